"""What the language models' examples share: a published model's files, and the user's text."""

import argparse
import json
import sys
import zlib
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from resumable import positive
from tokenizers import Tokenizer

import hotgrad as hg


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, with plain line ends and no byte order mark."""
    data = path.read_bytes()
    detected = json.detect_encoding(data)  # these three come from a mark; the others are guesses
    encoding = detected if detected in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
    advice = "If it is plain text, name its encoding, such as --encoding cp1252 or utf-16-le."
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise ValueError(f"there is no text encoding named {encoding!r}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        fault = f"line {line} has the byte {error.object[error.start]:#04x}"
        raise ValueError(f"{path} is not {encoding} text: {fault}. {advice}") from error
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, so it is not {encoding} text. {advice}")
    # Files that were joined have marks in the middle too.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def model_file(model: str, name: str) -> Path:
    """A file from a model's folder, or else from the Hugging Face Hub."""
    path = Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))
    if not path.is_file():
        raise FileNotFoundError(f"the folder {model} has no {name}")
    return path


def add_text_options(parser: argparse.ArgumentParser, model: str, out: str, lr: float) -> None:
    """The options of fine-tuning on a text, with these defaults."""
    parser.add_argument("text", type=Path, help="a plain text file")
    parser.add_argument("--encoding", help="needed if it is not UTF-8 and has no byte order mark")
    parser.add_argument("--model", default=model, help="a Hub name or a folder")
    parser.add_argument("--out", type=Path, default=Path(out))
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--save-every", type=positive, default=25)
    parser.add_argument("--batch-size", type=positive, default=4)
    parser.add_argument("--length", type=positive, default=128, help="tokens in each sequence")
    parser.add_argument("--lr", type=float, default=lr)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--prompt", default="", help="by default, the start of the text")
    parser.add_argument("--sample-tokens", type=positive, default=60)


class TrainingText:
    """The text that those options name, as tokens."""

    def __init__(self, args: argparse.Namespace) -> None:
        text, self.args = read_text(args.text, args.encoding), args
        self.tokenizer = Tokenizer.from_file(str(model_file(args.model, "tokenizer.json")))
        self.tokens = np.array(self.tokenizer.encode(text).ids)
        if len(self.tokens) <= args.length:
            raise ValueError(
                f"{args.text} has {len(self.tokens)} tokens, too few for --length {args.length}"
            )
        names = ("model", "steps", "batch_size", "length", "lr", "seed")
        self.settings = {name: vars(args)[name] for name in names}
        self.settings["text_checksum"] = zlib.crc32(text.encode())

    def check_fits(self, context: int) -> None:
        """Raise if a sequence is longer than the model can take."""
        if self.args.length > context:
            raise ValueError(
                f"--length {self.args.length} is more than the model's {context} tokens"
            )

    def windows(self) -> NDArray[np.int64]:
        """A batch of random stretches, each with one more token for the last label."""
        length = self.args.length
        starts = hg.random.randint((self.args.batch_size, 1), high=len(self.tokens) - length)
        windows: NDArray[np.int64] = self.tokens[starts.numpy() + np.arange(length + 1)]
        return windows

    def prompt(self) -> list[int]:
        """The tokens of the prompt, or else the text's first few."""
        ids: list[int] = self.tokenizer.encode(self.args.prompt).ids or self.tokens[:8].tolist()
        return ids

    def show(self, ids: list[int]) -> None:
        """Print tokens as text."""
        terminal = sys.stdout.encoding or "utf-8"  # which may lack some of the characters
        print(self.tokenizer.decode(ids).encode(terminal, "replace").decode(terminal))
