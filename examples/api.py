"""A whole job from Python: train, evaluate, predict, chat and export. Run it as `python examples/api.py`."""

import json
from pathlib import Path

import tunewright


def clock_row(minutes: int) -> dict[str, str]:
    hour, minute = divmod(minutes, 60)
    spoken = f"{hour % 12 or 12}:{minute:02} {'pm' if hour >= 12 else 'am'}"
    return {"instruction": f"On the 24-hour clock: {spoken}", "output": f"{hour:02}:{minute:02}"}


def main(model: str, folder: Path, steps: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "times.json").write_text(json.dumps([clock_row(minutes) for minutes in range(0, 24 * 60, 3)]))
    recipe = {
        "model_name_or_path": model,
        "dataset": folder / "times.json",
        "val_size": 24,
        "learning_rate": 1e-3,
        "max_steps": steps,
        "max_new_tokens": 16,
        "output_dir": folder / "run",
    }
    run = tunewright.train(recipe).output_dir

    print("held-out loss:", tunewright.evaluate(run)["eval_loss"])
    scores = tunewright.predict(run, compare=True).metrics
    print(
        f"exact answers: {scores['predict_base_exact_match']:.0f}% before, {scores['predict_exact_match']:.0f}% after"
    )

    tuned = tunewright.load(run, do_sample=False)
    print(tuned.chat("On the 24-hour clock: 9:41 pm").text)
    for piece in tuned.stream([{"role": "user", "content": "On the 24-hour clock: 12:07 am"}]):
        print(piece, end="", flush=True)

    print("\nmerged model:", tunewright.export(run).export_dir)


if __name__ == "__main__":
    main("HuggingFaceTB/SmolLM2-135M-Instruct", Path("saves/api-example"), steps=60)
