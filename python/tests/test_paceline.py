"""The installed wheel. `.ci/run` runs these outside the checkout, with no Rust on the path."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import paceline
import pytest

ROWS = [{"text": f"{number} squared is {number * number}. "} for number in range(200)]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
ENDLESS = {"train.steps": 10**6}


def run(name="a", ranks=1, **data):
    config = {"model_type": "llama", "vocab_size": 257, "hidden_size": 16, "intermediate_size": 32}
    return {
        "run": {"dir": Path(name), "device": "cpu", "threads": 1, "sample": None},
        "model": {"config": config | {"num_hidden_layers": 2, "num_attention_heads": 2}},
        "data": {"train": ROWS, "validation": ROWS[:20], "tokenizer": "bytes", "sequence_length": 48} | data,
        "train": {"steps": 6, "batch_size": 4, "micro_batch_size": 2},
        "optimizer": {"learning_rate": 1e-2},
        "parallel": {"pipeline": ranks},
    }


def losses(result):
    return [line["loss"] for line in result.metrics if "loss" in line]


def saved_step(name="a"):
    return int(max(Path(name, "checkpoints").glob("step-*")).name.removeprefix("step-"))


def commands_here():
    """The paceline processes that run in this test's folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "exe").readlink().name == "paceline" and (process / "cwd").readlink() == Path.cwd():
                found.append(process)
        except OSError:
            continue
    return found


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PACELINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_the_wheel_is_installed_with_its_command_and_its_types():
    assert Path(paceline.__file__).is_relative_to(sys.prefix)
    assert Path(paceline.__file__).with_name("py.typed").exists()
    version = subprocess.check_output([shutil.which("paceline", path=f"{sys.prefix}/bin"), "--version"], text=True)
    assert version.startswith("paceline ")


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_plans_trains_resumes_evaluates_and_generates(ranks):
    whole = paceline.train(run("whole"))
    plan, seen = paceline.plan(run(ranks=ranks)), []
    stopped = paceline.train(run(ranks=ranks), stop_after=2, on_step=seen.append)
    assert (stopped.step, stopped.finished, stopped.model_dir) == (2, False, None)
    result = paceline.train(run(ranks=ranks), on_step=seen.append, on_validation=seen.append)
    assert (result.step, result.finished, result.model_dir) == (6, True, Path("a/model").absolute())
    assert seen == result.metrics and losses(result) == losses(whole) and losses(result)[-1] < losses(result)[0]
    assert plan["peak_bytes"] == seen[0]["peak_bytes"] and len(plan["peak_bytes"]) == ranks
    assert paceline.evaluate(run(ranks=ranks))["loss"] == seen[-1]["validation_loss"]
    assert paceline.train(run(ranks=ranks)).metrics == result.metrics

    options = {"max_tokens": 5, "temperature": 0}
    texts = paceline.generate(result.model_dir, ["12 squared", "7"], **options)
    assert len(texts) == 2 and all(texts) and paceline.generate(whole.model_dir, "12 squared", **options) == texts[0]


def test_a_path_with_changes_is_the_same_run_as_a_dict():
    Path("-rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    Path("-run.toml").write_text('data = { sequence_length = 48, tokenizer = "bytes" }\ntrain.steps = 1\n')
    sections = run("b")
    changes = {"model.config": sections["model"]["config"], "data.train": Path("-rows.jsonl"), "run.dir": "b"}
    changes |= {"train.steps": 6, "train.batch_size": 4, "train.micro_batch_size": 2, "optimizer.learning_rate": 0.01}
    assert losses(paceline.train("-run.toml", set=changes)) == losses(paceline.train(run()))
    assert paceline.plan("-run.toml", set=changes, fit="2xH100")["fits"]


def test_a_dataset_is_its_rows_also_in_a_mixture():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS)
    expected = losses(paceline.train(run()))
    assert losses(paceline.train(run("b", train=dataset))) == expected
    assert losses(paceline.train(run("c", train=[{"path": dataset, "weight": 2}]))) == expected
    for other, part in [
        (datasets.DatasetDict(train=dataset), "one split"),
        (dataset.to_iterable_dataset(), "Iterable"),
    ]:
        with pytest.raises(paceline.InputError, match=part):
            paceline.train(run("d", train=other))


def test_text_stays_text():
    nasty = "$(touch hit) `touch hit`; \"'\\ \x00\x7f\n[run] é 🙂 --help"
    Path("chat.jinja").write_text(TEMPLATE)
    turns = [{"role": "user", "content": nasty}, {"role": "assistant", "content": "ok"}]
    name = nasty.replace("\x00", "")
    settings = run(
        name, train=[{"messages": turns}] * 8, validation=None, chat_template="chat.jinja", sequence_length=96
    )
    result = paceline.train(settings)
    assert result.run_dir.name == name
    options = {"chat": True, "max_tokens": 4, "temperature": 0}
    assert paceline.generate(result.model_dir, nasty, **options) == paceline.generate(
        result.model_dir, turns[:1], **options
    )
    assert not Path("hit").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"stepz": 1}}, "^train.stepz: unknown key; did you mean `steps`"),
        ({"run": {"seed": object()}}, "^run.seed: a run file cannot hold"),
        ({"run": {"sample": "\ud800"}}, "UTF-8"),
        ({"data": run()["data"] | {"train": [*ROWS, "text"]}}, "^data.train: row 201 is of type str"),
        ({"data": run()["data"] | {"train": [{"text": b"a"}]}}, "^data.train: row 1: JSON cannot hold"),
        ({"data": run()["data"] | {"train": "absent.txt"}}, "absent.txt"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(paceline.InputError, match=message):
        paceline.train(run() | changes)
    assert not Path("a").exists()


def test_a_flags_refusal_is_bad_input_and_a_ruined_run_a_failure():
    with pytest.raises(paceline.InputError, match="not below 0"):
        paceline.generate("a", "b", temperature=-1)
    with pytest.raises(paceline.RunError, match="not finite"):
        paceline.train(run(), set={"optimizer.learning_rate": 1e30})


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_or_an_interrupt_saves_and_leaves_no_process(ranks, kind):
    def on_step(metrics):
        if metrics["step"] == 3:
            assert commands_here()
            if kind is KeyboardInterrupt:
                signal.raise_signal(signal.SIGINT)
            raise ZeroDivisionError

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(kind):
        paceline.train(run(ranks=ranks), set=ENDLESS, on_step=on_step)
    signal.signal(signal.SIGINT, handler)
    step = saved_step()
    assert step >= 3 and not commands_here()
    assert len(losses(paceline.train(run(), set=ENDLESS, stop_after=step + 1))) == step + 1


def script(changes, last_line):
    settings = run() | {"run": {"dir": "a", "device": "cpu"}}
    Path("script.py").write_text(f"import os, paceline\nrun, changes = {settings!r}, {changes!r}\n{last_line}")
    return [sys.executable, "script.py"]


def test_a_run_saves_and_ends_when_its_program_is_killed():
    command = script(ENDLESS, "paceline.train(run, set=changes, on_step=lambda _: os.kill(os.getpid(), 9))")
    assert subprocess.run(command).returncode == -9
    for _ in range(3000):
        if not commands_here():
            break
        time.sleep(0.01)
    assert saved_step() >= 1 and not commands_here()


def test_a_terminal_gets_a_bar():
    reader, terminal = pty.openpty()
    command = script({}, "paceline.train(run)")
    subprocess.run(command, stderr=terminal, check=True, env=os.environ | {"TQDM_NCOLS": "120", "TQDM_NROWS": "20"})
    shown = os.read(reader, 1 << 16).decode()
    assert "training: 100%" in shown and "6/6" in shown and "loss" in shown
