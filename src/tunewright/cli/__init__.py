"""The `tunewright` command. Subcommands import what they need when they run, so help and typos answer at once."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import tunewright
from tunewright.cli.terminal import outliving_the_reader

if TYPE_CHECKING:
    from tunewright.cli.session import Session
    from tunewright.recipe import Recipe

app = typer.Typer(
    help="Fine-tune language models from LLaMA-Factory and FastChat recipes.\n\n"
    "RECIPE is a YAML or JSON file, flags, or both, followed by any key=value. "
    "The commands that use a tuned model also take a run's folder.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
TAKES_RECIPE = {"ignore_unknown_options": True}
RecipeWords = Annotated[list[str], typer.Argument(metavar="RECIPE", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command(context_settings=TAKES_RECIPE)
def train(words: RecipeWords) -> None:
    """Plan, rehearse, train and save. Run it again to resume."""
    from tunewright.cli.session import Session

    with outliving_the_reader(), Session() as session:
        recipe = session.recipe_to_train(words)
        session.log.folder = recipe.output.output_dir
        from tunewright.cli.run_view import RunView
        from tunewright.cli.use_view import AnswerCounter, show_metrics
        from tunewright.workflows.sequel import has_sequel, run_sequel
        from tunewright.workflows.train import check_output_dir, ranks_to_start, train

        check_output_dir(recipe)
        if recipe.output.do_train:
            if not ranks_to_start(recipe):
                session.set_up_libraries(recipe)
            with RunView(session.output, on_first_step=session.log.open) as view:
                result = train(recipe, view)
            view.finished(result)
        if has_sequel(recipe):
            session.set_up_libraries(recipe)
            with AnswerCounter(session.output) as counter:
                metrics = run_sequel(recipe, counter)
            show_metrics(session.output, metrics)


@app.command(context_settings=TAKES_RECIPE)
def plan(
    words: RecipeWords,
    device: Annotated[str | None, typer.Option(help="A card that need not be here, such as a100-80g.")] = None,
    devices: Annotated[int | None, typer.Option(min=1, help="How many. By default one, or all that are here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether the job fits, and how it would run."""
    from tunewright.cli.session import Session

    with Session() as session:
        recipe = session.recipe_to_train(words)
        session.set_up_libraries(recipe)
        from tunewright.cli.plan_view import show_memory, show_plan
        from tunewright.workflows.plan import plan

        summary = plan(recipe, device, devices)
        if as_json:
            session.output.print_json(data=summary.as_dict())
        else:
            show_plan(session.output, summary)
            show_memory(session.output, summary)
        summary.require_fit()


@app.command(context_settings=TAKES_RECIPE)
def data(
    words: RecipeWords,
    dump: Annotated[Path | None, typer.Option(help="Write input_ids and labels here, as JSON Lines.")] = None,
) -> None:
    """Show counts, lengths, drops, and samples with their loss mask."""
    from tunewright.cli.session import Session
    from tunewright.recipe import read_arguments

    with Session() as session:
        recipe = session.keeping_secret(read_arguments(words))
        recipe.check_data_keys()
        from tunewright.cli.data_view import show_data
        from tunewright.workflows.data import inspect_data

        show_data(session.output, inspect_data(recipe, dump))


@contextmanager
def _using_a_tuned_model(words: list[str]) -> Iterator[tuple["Session", "Recipe"]]:
    from tunewright.cli.session import Session
    from tunewright.workflows.tuned_recipe import read_tuned_recipe

    with Session() as session:
        recipe = session.keeping_secret(read_tuned_recipe(words))
        session.set_up_libraries(recipe)
        yield session, recipe


@app.command("eval", context_settings=TAKES_RECIPE)
def evaluate(words: RecipeWords) -> None:
    """Report the tuned model's loss, perplexity and token accuracy."""
    with _using_a_tuned_model(words) as (session, recipe):
        from tunewright.cli.use_view import show_metrics
        from tunewright.workflows.evaluate import evaluate

        show_metrics(session.output, evaluate(recipe))


@app.command(context_settings=TAKES_RECIPE)
def predict(
    words: RecipeWords,
    compare: Annotated[bool, typer.Option("--compare", help="Put the base model's answers beside them.")] = False,
) -> None:
    """Answer the evaluation data, and score the answers. Run it again to resume."""
    with outliving_the_reader(), _using_a_tuned_model(words) as (session, recipe):
        from tunewright.cli.use_view import AnswerCounter, show_metrics
        from tunewright.workflows.predict import predict

        with AnswerCounter(session.output) as counter:
            result = predict(recipe, compare, counter)
        show_metrics(session.output, result.metrics)
        session.output.print(f"Saved to {result.file}", style="green")


@app.command(context_settings=TAKES_RECIPE)
def chat(words: RecipeWords) -> None:
    """Talk to the tuned model."""
    with _using_a_tuned_model(words) as (session, recipe):
        from tunewright.cli.chat_view import converse
        from tunewright.workflows.tuned_model import load_to_chat

        converse(session.output, load_to_chat(recipe))


@app.command(context_settings=TAKES_RECIPE)
def export(words: RecipeWords) -> None:
    """Write the tuned model as merged safetensors or GGUF, and check it."""
    with _using_a_tuned_model(words) as (session, recipe):
        from tunewright.cli.use_view import show_export
        from tunewright.workflows.export import export

        show_export(session.output, export(recipe))


@app.command(context_settings=TAKES_RECIPE)
def api(words: RecipeWords) -> None:
    """Serve the tuned model over OpenAI's protocol. Reads API_HOST, API_PORT, API_KEY and API_MODEL_NAME."""
    from tunewright.cli.session import Session
    from tunewright.workflows.serve import Endpoint
    from tunewright.workflows.tuned_recipe import read_tuned_recipe

    with outliving_the_reader(), Session() as session:
        recipe = session.keeping_secret(read_tuned_recipe(words))
        with Endpoint() as endpoint:  # a port that is taken is found before torch loads
            session.set_up_libraries(recipe)
            from tunewright.workflows.tuned_model import load

            model = load(recipe)
            session.log.open()
            with suppress(KeyboardInterrupt):
                endpoint.serve(model, recipe)


@app.command()
def webui(
    data_dir: Annotated[Path, typer.Option(help="Where data sets are, and uploads go.")] = Path("data"),
    runs_dir: Annotated[Path, typer.Option(help="Where runs are, and new ones go.")] = Path("saves"),
) -> None:
    """Open the web UI. Reads GRADIO_SERVER_NAME, GRADIO_SERVER_PORT and WEBUI_PASSWORD."""
    from tunewright.cli.session import Session
    from tunewright.ui import serve

    with Session() as session, suppress(KeyboardInterrupt):
        session.log.open()
        serve(data_dir, runs_dir)


@app.command()
def doctor(
    log: Annotated[str | None, typer.Argument(help="A log from any trainer, or - for standard input.")] = None,
    as_json: AsJson = False,
    lang: Annotated[str | None, typer.Option(help="en or zh. By default, the locale's.")] = None,
) -> None:
    """Check this machine, or explain a log."""
    from tunewright.cli.doctor_view import show_diagnosis, show_json, show_machine
    from tunewright.cli.session import Session
    from tunewright.doctor import language
    from tunewright.workflows.doctor import check_this_machine, explain_log

    with Session() as session:
        spoken = language(lang)
        diagnosis = explain_log(log, spoken)
        if as_json:
            show_json(session.output, diagnosis or check_this_machine(spoken))
        elif diagnosis:
            show_diagnosis(session.output, diagnosis, spoken)
        else:
            show_machine(session.output, check_this_machine(spoken), spoken)


@app.command()
def env() -> None:
    """Print the versions that a bug report needs."""
    from tunewright.workflows.doctor import installed_versions

    print("\n".join(f"{name}: {value}" for name, value in installed_versions().items()))


@app.command()
def version() -> None:
    """Print the version."""
    print(f"tunewright {tunewright.__version__}")


def _silence_the_end() -> None:
    """Triton's bindings would report as leaks the objects that were left uncollected."""
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for what the locale cannot spell, as on standard error
    # Launchers put their own flag first, and older scripts have no subcommand.
    words = [word for word in sys.argv[1:] if not word.startswith(("--local_rank=", "--local-rank="))]
    if words[:1] in (["help"], ["--version"]):
        words = ["--help" if words[0] == "help" else "version"]
    elif words and words[0] not in ("-h", "--help") and (words[0].startswith("-") or Path(words[0]).suffix):
        words = ["train", *words]
    atexit.register(_silence_the_end)  # first, so that it runs after the libraries' own
    try:
        app(words, prog_name="tunewright")
    finally:
        gc.freeze()  # or the interpreter spends a second collecting torch's objects before it exits
