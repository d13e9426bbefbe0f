"""Compares `paceline tokenize` with Python's `tokenizers`, and its memory on ten times the input.

Both read the same JSON Lines on the same cores and write the same ids, which is checked. Python
uses `encode_batch_fast`, its quickest call. Times include loading the tokenizer. The text is made
up, with 300,000 words at Zipf's frequencies, unless --text names a file. That file is repeated to
the size, so one under about 20 MB flatters Paceline, which remembers words.
"""

import argparse
import array
import filecmp
import itertools
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

MEGABYTE = 1_000_000
MADE_UP_BYTES = 20 * MEGABYTE
WORDS = 300_000
ROW_CHARACTERS = 3000
BATCH_ROWS = 1000
END_OF_DOCUMENT = 0
SYLLABLES = "the an in er on re at en ti or es al st ar to nd le is ing ou co de ment pro ly ex tion un ma si"


def made_up_text(size: int) -> str:
    draw = random.Random(0)
    syllables = SYLLABLES.split()
    words = ["".join(draw.choices(syllables, k=1 + (rank + 1).bit_length() // 5)) for rank in range(WORDS)]
    frequencies = list(itertools.accumulate(1 / rank for rank in range(1, WORDS + 1)))
    sentences, length = [], 0
    while length < size:
        sentence = " ".join(draw.choices(words, cum_weights=frequencies, k=draw.randint(4, 30)))
        sentences.append(sentence.capitalize() + draw.choice([". ", ". ", ", ", "? ", ".\n\n"]))
        length += len(sentences[-1])
    return "".join(sentences)


def write_inputs(folder: Path, source: Path | None, sizes: list[int]) -> None:
    """Writes SIZE.txt and SIZE.jsonl for each size in megabytes."""
    text = source.read_text(encoding="utf-8") if source else made_up_text(min(MADE_UP_BYTES, max(sizes) * MEGABYTE))
    rows = [text[start : start + ROW_CHARACTERS] for start in range(0, len(text), ROW_CHARACTERS)]
    forms = {"txt": rows, "jsonl": [json.dumps({"text": row}, ensure_ascii=False) + "\n" for row in rows]}
    for size, (extension, parts) in itertools.product(sizes, forms.items()):
        with open(folder / f"{size}.{extension}", "wb") as file:
            for part in itertools.cycle(parts):
                if file.tell() >= size * MEGABYTE:
                    break
                file.write(part.encode())


def run_peer(tokenizer_name: str, rows: Path, out: Path) -> None:
    from tokenizers import Tokenizer

    load = Tokenizer.from_file if os.path.isfile(tokenizer_name) else Tokenizer.from_pretrained
    tokenizer = load(tokenizer_name)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    type_code = "H" if tokenizer.get_vocab_size() < 65_500 else "i"
    with open(rows, encoding="utf-8") as lines, open(out, "wb") as file:
        while batch := [json.loads(line)["text"] for line in itertools.islice(lines, BATCH_ROWS)]:
            for encoding in tokenizer.encode_batch_fast(batch, add_special_tokens=False):
                array.array(type_code, [*encoding.ids, END_OF_DOCUMENT]).tofile(file)


def run_apart(work: Callable[..., None], *arguments: object) -> float:
    """Seconds that `work` takes in a process of its own. A child's peak memory counts its parent's."""
    start = time.perf_counter()
    process = multiprocessing.get_context("spawn").Process(target=work, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{work.__name__} failed")
    return time.perf_counter() - start


def run_paceline(binary: str, tokenizer_name: str, source: Path, prefix: Path) -> tuple[float, float]:
    """Seconds, and peak resident MiB."""
    options = ["--tokenizer", tokenizer_name, "--out", str(prefix), "--end-of-document", str(END_OF_DOCUMENT)]
    start = time.perf_counter()
    process = subprocess.Popen([binary, "tokenize", str(source), *options], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("paceline tokenize failed")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", default=str(Path(__file__).resolve().parent.parent / "target/release/paceline"))
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M", help="a hub name or a tokenizer.json")
    parser.add_argument("--megabytes", type=int, default=100, help="the smaller size; needs 30 times that on disk")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to use instead of made-up text")
    options = parser.parse_args()
    small, large = options.megabytes, 10 * options.megabytes
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run_apart(write_inputs, folder, options.text, [small, large])

        def measure(source: str) -> tuple[float, float]:
            return run_paceline(options.binary, options.tokenizer, folder / source, folder / "ours")

        # Downloads the tokenizer, if need be, before anything is timed.
        (folder / "first.txt").write_text("first")
        measure("first.txt")
        peer_seconds = run_apart(run_peer, options.tokenizer, folder / f"{small}.jsonl", folder / "peer.bin")
        for extension in ("jsonl", "txt"):
            seconds, peak = measure(f"{small}.{extension}")
            if extension == "jsonl":
                if not filecmp.cmp(folder / "ours.bin", folder / "peer.bin", shallow=False):
                    sys.exit("the ids differ from Python's")
                speeds = f"Paceline {small / seconds:.2f} MB/s, Python {small / peer_seconds:.2f} MB/s"
                print(f"{small} MB of rows: {speeds}, ratio {peer_seconds / seconds:.2f}; same ids", flush=True)
            large_seconds, large_peak = measure(f"{large}.{extension}")
            peaks = f"{peak:.0f} MiB on {small} MB, {large_peak:.0f} MiB on {large} MB, ratio {large_peak / peak:.2f}"
            print(f".{extension}: peak {peaks}; {large / large_seconds:.2f} MB/s", flush=True)


if __name__ == "__main__":
    main()
