import hashlib
import io
import os

import gdcm
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from pydicom import Dataset
from pydicom.uid import SecondaryCaptureImageStorage
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel

from fedveil.errors import FedveilError
from fedveil_tasks.nephropathy.backbones import PRETRAINED
from fedveil_tasks.nephropathy.examples import examples_of
from fedveil_tasks.nephropathy.images import cache, decoding, dicom_process
from fedveil_tasks.nephropathy.images.decoding import decode
from fedveil_tasks.nephropathy.images.pictures import Flaw
from fedveil_tasks.nephropathy.images.pretrained import FrozenEncoder
from fedveil_tasks.nephropathy.images.store import ImageStore
from fedveil_tasks.nephropathy.spec import Images
from support.commands import real_data
from support.hospital import CPU, TINY_CNN, examples_in, kidney_job, problems_in
from support.oracle import DEVICES

PIXELS = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
GREY = PIXELS[..., 0].astype(np.uint16)
CNN = Images(encoder="cnn", size=32)


def saved(pixels, form="PNG", **options):
    Image.fromarray(pixels).save(content := io.BytesIO(), form, **options)
    return content.getvalue()


def dicom(pixels, kind, bits, **fields):
    file = Dataset()
    file.SOPClassUID = SecondaryCaptureImageStorage
    file.set_pixel_data(pixels, kind, bits)
    file.update(fields)
    file.save_as(content := io.BytesIO(), enforce_file_format=True)
    return content.getvalue()


def test_every_format_gives_the_same_picture():
    upside_down, grey = Image.Exif(), PIXELS[..., 0]
    upside_down[0x0112] = 3
    for content in (saved(PIXELS), dicom(PIXELS, "RGB", 8), saved(PIXELS[::-1, ::-1], exif=upside_down)):
        np.testing.assert_array_equal(decode(content, 32), PIXELS.transpose(2, 0, 1))
    wide = grey.astype(np.uint16)
    for content in (saved(wide << 8), dicom(wide << 4, "MONOCHROME2", 12), dicom(255 - grey, "MONOCHROME1", 8)):
        np.testing.assert_array_equal(decode(content, 32), [grey] * 3)


def lookup_table(first, entries, bits):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    table.add_new("LUTData", "US", list(entries))
    return [table]


@pytest.mark.parametrize(
    ("stored", "fields"),
    [
        (GREY + 2000, {"WindowCenter": 2128, "WindowWidth": 256}),
        (GREY + 2000, {"WindowCenter": [2128, 40], "WindowWidth": [256, 10]}),
        (GREY * 2, {"RescaleSlope": 0.5, "RescaleIntercept": -128, "WindowCenter": 0, "WindowWidth": 256}),
        (GREY + 500, {"VOILUTSequence": lookup_table(500, range(0, 4096, 16), 12)}),
        (GREY, {"ModalityLUTSequence": lookup_table(0, range(0, 65536, 256), 16)}),
        ((GREY.astype(np.int16) - 128) * 256, {}),
    ],
    ids=["window", "two windows", "rescaled", "VOI table", "modality table", "signed"],
)
def test_dicom_is_shown_through_its_transforms(stored, fields):
    np.testing.assert_array_equal(decode(dicom(stored, "MONOCHROME2", 16, **fields), 32), [GREY] * 3)


def compressed(folder, syntax):
    (path := folder / "compressed.dcm").write_bytes(dicom(PIXELS, "RGB", 8))
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(syntax))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    return path.read_bytes()


@pytest.mark.parametrize("syntax", ["JPEGLosslessProcess14_1", "JPEGLSLossless", "JPEG2000Lossless", "RLELossless"])
def test_losslessly_compressed_dicom_gives_the_same_picture(tmp_path, syntax):
    content = compressed(tmp_path, getattr(gdcm.TransferSyntax, syntax))
    np.testing.assert_array_equal(decode(content, 32), PIXELS.transpose(2, 0, 1))


def test_a_transfer_syntax_without_a_decoder_is_named_as_the_cause(tmp_path):
    content = compressed(tmp_path, gdcm.TransferSyntax.JPEGLSLossless)
    assert decode(content.replace(b"1.2.840.10008.1.2.4.80", b"1.2.840.10008.1.2.4.92"), 32) is Flaw.NO_DECODER


def test_a_decoder_that_dies_costs_that_patients_dicom_files_alone(files):
    (path := files.folder / "a.dcm").write_bytes(dicom(PIXELS, "RGB", 8))
    decode(path.read_bytes(), 32)
    dicom_process._decoder_of(os.getpid())._process.kill()
    numbers = ImageStore(None, None, CPU).enter(CNN, [("ann", str(path)), ("ann", str(path)), ("bob", str(path))])
    assert numbers == [-Flaw.BREAKS_DECODER, -Flaw.BREAKS_DECODER, 1]


def test_in_a_folder_dicom_needs_no_ending_and_any_other_file_is_counted(files):
    (own := files.folder / "eyes" / "ann").mkdir(parents=True)
    for name in ("1.2.840.7", "DICOMDIR", "IM01"):
        (own / name).write_bytes(dicom(PIXELS, "RGB", 8))
    (own / "scan.tif").write_bytes(saved(PIXELS, "TIFF"))
    charts = files.charts("id,age\nann,50\n", fundus={"path": own.parent})
    assert charts.images["fundus"].content.tolist() == [str(own / "1.2.840.7"), str(own / "IM01")]
    assert problems_in(charts) == {"file(s) that are not JPEG, PNG or DICOM": [3]}


def test_the_real_photographs_are_orange_discs_on_black():
    for name in ("fundus_full_size.jpg", "fundus_op_CONSTRUCTED.dcm"):
        pixels = decode(real_data(f"clinical/formats/{name}").read_bytes(), 224)
        red, green, blue = pixels[:, 90:130, 90:130].mean((1, 2))
        assert red > green > blue
        assert pixels[:, 0, 0].max() < 20


def test_a_picture_past_the_limit_is_not_unpacked(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 32 * 32 - 1)
    assert decode(saved(PIXELS), 32) is decode(dicom(PIXELS, "RGB", 8), 32) is Flaw.TOO_LARGE


def test_an_unreadable_image_is_counted_by_position_and_stops_nothing(files):
    (files.folder / "good.png").write_bytes(saved(PIXELS))
    (files.folder / "smith.jpg").write_bytes(saved(PIXELS, "JPEG")[:300])
    os.mkfifo(files.folder / "pipe.png")
    names = ["good.png", "smith.jpg", "lost.png", "pipe.png", "../good.png", ""]
    charts = files.charts("id,dkd,fundus\n" + "".join(f"{n},1,{name}\n" for n, name in enumerate(names)))
    inputs = examples_in(charts, kidney_job(task={"features": [], "fundus": TINY_CNN}).task).inputs
    assert inputs[torch.arange(6)][:, 0].tolist() == [1, 0, 0, 0, 0, 0]
    assert problems_in(charts) == {
        "fundus image(s) that cannot be read": [2, 3, 4],
        "fundus file(s) outside their folder": [5],
    }


@pytest.mark.parametrize(("limit", "value"), [("MAX_IMAGES", 2), ("MAX_PIXELS_OR_BYTES", 2_000_000)])
def test_a_job_takes_only_a_patients_latest_images_and_counts_the_rest(files, monkeypatch, limit, value):
    monkeypatch.setattr(f"fedveil_tasks.nephropathy.limits.{limit}", value)
    Image.new("RGB", (1000, 1000)).save(files.folder / "a.png")
    rows = [f"{patient},1,{year}-01-01,a.png" for patient, year in [(1, 2021), (1, 2019), (1, 2020), (2, 2018)]]
    charts = files.charts("\n".join(["id,dkd,index_date,fundus", *rows]))
    inputs = examples_in(charts, kidney_job(task={"features": [], "fundus": TINY_CNN}).task).inputs
    assert inputs[torch.arange(4)][:, 0].tolist() == [1, 0, 1, 1]
    assert problems_in(charts) == {"fundus image(s) past a job's limit for one patient": [2]}


def test_an_opt_out_leaves_nothing_of_the_patient_in_the_cache(files):
    (path := files.folder / "a.png").write_bytes(saved(PIXELS))
    (other := files.folder / "b.png").write_bytes(saved(255 - PIXELS))
    store = ImageStore(files.folder / "work", None, CPU)
    stays, leaves = store.enter(CNN, [("stays", str(other)), ("leaves", str(path))])
    trace = store.pixels(leaves)[:64].tobytes()
    assert trace in (files.folder / "work" / cache.FILE).read_bytes()

    cache.forget_patients(files.folder / "work", {"leaves"})
    left = b"".join(file.read_bytes() for file in (files.folder / "work").iterdir())
    assert trace not in left
    assert b"leaves" not in left
    assert store.enter(CNN, [("stays", str(other)), ("new", str(other))]) == [stays, leaves + 1]
    assert store.pixels(leaves) is None


@pytest.fixture(scope="module")
def own_resnet(tmp_path_factory):
    """Random weights in a folder, so that no download is needed."""
    path = tmp_path_factory.mktemp("encoders") / "resnet-18/model.safetensors"
    path.parent.mkdir()
    torch.manual_seed(0)
    save_file(AutoModel.from_config(AutoConfig.for_model("resnet", **PRETRAINED["resnet-18"].shape)).state_dict(), path)
    return path.parents[1], {"sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "size": 32}


@pytest.mark.parametrize("device", DEVICES)
def test_features_are_computed_once_and_averaged_over_a_patients_images(files, own_resnet, monkeypatch, device):
    folder, settings = own_resnet
    for name, pixels in {"both/1": PIXELS, "both/2": PIXELS // 4, "first": PIXELS, "second": PIXELS // 4}.items():
        (path := files.folder / f"eyes/{name}.png").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(saved(pixels))
    spec = kidney_job(task={"features": [], "fundus": settings}).task
    charts = files.charts("id,dkd\nboth,1\nfirst,0\nsecond,0\nwithout,0\n", fundus={"path": "eyes"})
    encoded, encode = [], FrozenEncoder.encode
    monkeypatch.setattr(FrozenEncoder, "encode", lambda self, images: encoded.extend(images) or encode(self, images))
    for _ in range(2):
        both, first, second, without = examples_of(
            charts, spec, ImageStore(files.folder / "work", folder, torch.device(device))
        ).inputs.held
        torch.testing.assert_close(both, (first + second) / 2)
        assert not first.allclose(second)
        assert not without.any()
        assert len(encoded) == 4


def test_weights_with_another_hash_are_refused(own_resnet):
    with pytest.raises(FedveilError, match="but the job pins 1cf00e"):
        FrozenEncoder(Images(), own_resnet[0], CPU)


def test_a_hospital_without_images_needs_no_weights(files):
    charts, spec = files.charts("id,dkd,age\n1,1,74\n"), kidney_job(task={"features": ["age"], "fundus": {}}).task
    assert examples_of(charts, spec, ImageStore(None, files.folder, CPU)).inputs.held.tolist() == [[1] + [0] * 513]


@pytest.mark.parametrize("name", PRETRAINED)
def test_the_hubs_weights_have_the_pinned_hash_and_give_the_publishers_features(name):
    try:
        hf_hub_download(PRETRAINED[name].repository, "model.safetensors")
        theirs = AutoModel.from_pretrained(PRETRAINED[name].repository)
    except Exception:
        pytest.skip(f"the hub does not serve {name} here")
    pixels = decode(saved(PIXELS), 56)
    (ours,) = FrozenEncoder(Images(encoder=name), None, CPU).encode([pixels])
    scaled = (pixels.T / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    expected = theirs(torch.tensor(scaled.T[None]).float()).pooler_output.detach().flatten()
    assert len(ours) == PRETRAINED[name].features
    np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_jobs_with_ever_new_sizes_do_not_fill_the_disk(files):
    (path := files.folder / "a.png").write_bytes(saved(PIXELS))
    store = ImageStore(files.folder / "work", None, CPU)
    numbers = [
        store.enter(Images(encoder="cnn", size=size), [("a", str(path))])[0] for size in (16, 17, 18, 19, 16, 20)
    ]
    assert [store.pixels(each) is not None for each in numbers] == [True, False, True, True, True, True]
