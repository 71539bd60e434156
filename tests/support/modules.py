"""Modules as a task's author might write them."""

from torch import nn


class Net(nn.Module):
    """Has these layers, and computes `forward(self, features)`."""

    def __init__(self, forward, **layers):
        super().__init__()
        self._forward = forward
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, features):
        return self._forward(self, features)


def resnet():
    """A small ResNet of `transformers` with generated weights, and BatchNorm frozen as in fine-tuning."""
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=3)
    model = Net(lambda net, images: net.resnet(images).logits, resnet=ResNetForImageClassification(config))
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval().requires_grad_(False)
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 2)
    return model
