"""`cbir evaluate`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from cbir.cli import options
from cbir.cli.options import OutputFormat, apply_flags, decode_argument, load_config
from cbir.cli.output import print_record, print_rows
from cbir.cli.pages import write_page
from cbir.errors import UsageError

if TYPE_CHECKING:
    from cbir.search.evaluation import Evaluation


@options.add_flags(options.declare_search_flags)
def evaluate_index(
    context: Context,
    index_location: options.IndexLocation,
    at: Annotated[str, Option(metavar="K,K...", help="The cut-offs.")] = "5,10,20,50,100",
    exclude_self: Annotated[
        bool, Option("--exclude-self", help="Leave each query out of its own hits.")
    ] = False,
    sample: Annotated[int, Option(metavar="N", help="The most images to use as queries.")] = 2000,
    html: options.HtmlFile = None,
    snapshot_number: options.SnapshotNumber = None,
    output_format: options.FormatFlag = OutputFormat.table,
    config_file: options.ConfigFile = None,
) -> None:
    """Measure how often an indexed image's hits have its label."""
    keywords = apply_flags(load_config(config_file).search, context).to_dict()
    keywords["exclude_self"] = exclude_self
    try:
        cutoffs = [int(token) for token in at.replace(",", " ").split()]
    except ValueError:
        raise UsageError(f"--at is {at!r}; expected integers, such as 5,10,20") from None
    from cbir.index import Index

    if html is not None:
        from cbir import report

        report.check_destination(decode_argument(html))
    index = Index(decode_argument(index_location), snapshot_number)
    evaluation = index.evaluate(cutoffs, sample=sample, **keywords)
    if html is not None:
        page = report.render_evaluation_page(index, evaluation, settings=keywords)
        write_page(page, decode_argument(html))
    _print_evaluation(evaluation, output_format)


def _print_evaluation(evaluation: Evaluation, output_format: OutputFormat) -> None:
    if output_format is OutputFormat.json:
        print_record(evaluation.to_dict(), output_format)
        return
    rows: list[dict[str, Any]] = [
        {"label": label, **{f"P@{k}": value for k, value in precisions.items()}}
        for label, precisions in [*evaluation.per_label.items(), ("mean", evaluation.precision)]
    ]
    print_rows(rows, list(rows[0]), output_format)
    if output_format is OutputFormat.table:
        print()
        totals: dict[str, Any] = {f"recall@{k}": value for k, value in evaluation.recall.items()}
        totals[f"mean average precision@{max(evaluation.precision)}"] = (
            evaluation.mean_average_precision
        )
        totals["leave-one-out accuracy"] = evaluation.accuracy
        totals["share of the index scanned"] = evaluation.scanned
        print_record(totals | {"queries": evaluation.queries}, output_format)
