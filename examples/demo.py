"""Fine-tune a small model, and ask it a question that is not in its data, before and after."""

import sys
import time
from pathlib import Path

from transformers import pipeline
from transformers.utils import logging

from paceline import api

QUESTION = "What is Paceline?"


def answer(model: str) -> str:
    chat = pipeline("text-generation", model, dtype="float32")
    result = chat([{"role": "user", "content": QUESTION}], max_new_tokens=40, do_sample=False)
    return str(result[0]["generated_text"][-1]["content"])


def main() -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    out = sys.argv[1] if len(sys.argv) > 1 else time.strftime("runs/demo-%Y%m%d-%H%M%S")
    settings = api.load_settings(Path(__file__).with_name("fine_tune.toml"), {"output.dir": out})
    result = api.train(settings)
    print(f"\nThe trained model is in {result.model_dir}\n\n{QUESTION}\n")
    print(f"Before: {answer(settings.model.name)}\n")
    print(f"After:  {answer(str(result.model_dir))}")


if __name__ == "__main__":
    main()
