"""A job's report. It is made from the model's file alone, so it shows nothing that the job did not release."""

from fedveil.job.guarantee import describe_ancestry
from fedveil.job.planning import plan_for
from fedveil.models.file import ModelFile
from fedveil.privacy.display import show_guarantee
from fedveil_tasks.nephropathy import estimates
from fedveil_tasks.nephropathy.pages.templates import fill
from fedveil_tasks.nephropathy.predicting.assessor import spec_of
from fedveil_tasks.nephropathy.spec import GROUPS


def render_report(file: ModelFile, title: str) -> str:
    plan, released = plan_for(file.job), file.released
    names = {float(middle): estimates.observed_in(number) for number, middle in enumerate(estimates.BIN_MIDDLES)}
    return fill(
        "report.html",
        title=title,
        spec=spec_of(file.job),
        has_noise=plan.has_noise,
        guarantee=show_guarantee(plan.epsilon, plan.delta, plan.unit),
        ancestry=describe_ancestry(file.job),
        released=released,
        groups=GROUPS,
        widest=estimates.WIDEST,
        observed={middle: released[name] for middle, name in names.items() if name in released},
    )
