"""What each method is called, and what it means."""

from fedveil.privacy.display import show_spent

PRIVATE = "+dp"
ALONE = "alone"
TRANSFERRED = "transferred"
TRANSFERRED_PERSONALISED = "transferred+personalised"

METHODS = {
    "local": "Each site trains the job's network on its own records.",
    "local+dp": "The same, with the job's noise.",
    "pooled": "One network on all sites' records, as if they could be shared.",
    "pooled+dp": "The same, with the job's noise added once.",
    "fedavg": "The federation without noise or clipping.",
    "fedavg+dp": "The federation as the job runs it: every site adds noise.",
    "personalised": "Each site fits the fedavg model to all its own records but the scored ones.",
    "personalised+dp": "The same from the fedavg+dp model, as a site serves it. The fit itself is outside epsilon.",
}
CONTROLS = {
    ALONE: "The local model, fitted to the site's records in the same way. A site can do this without joining.",
    TRANSFERRED: "The model given with --from-model, as it is.",
    TRANSFERRED_PERSONALISED: "That model, fitted to the site's records.",
}


def show_epsilon(method: str, epsilon: float) -> str:
    """A dash where the sites share nothing, which is no worse than any epsilon."""
    return show_spent(epsilon) if method in METHODS and method != "local" else "-"


def title_of(metric: str) -> str:
    return {"auc": "AUC", "c_index": "C-index"}.get(metric, metric.replace("_", " ").capitalize())
