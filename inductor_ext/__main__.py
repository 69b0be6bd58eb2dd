"""The `inductor-ext` command."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

import torch

from . import Backend, _settings, compare
from ._commands import hub, script
from ._commands.comparison import Comparison
from ._commands.progress import progress
from ._report import Report

_RUN = """Run a Python script so that plain torch.compile uses inductor_ext, in the processes that it starts too.
The report is printed at exit. The INDUCTOR_EXT_* environment variables hold the settings.

examples:
  inductor-ext run train.py --epochs 3
  inductor-ext run torchrun --nproc-per-node 8 train.py
  inductor-ext run -m package.train
"""
_COMPARE = """Measure a training step of a Hugging Face language model on random tokens: in eager, under stock
torch.compile and under inductor_ext. The INDUCTOR_EXT_* environment variables hold the settings.

examples:
  inductor-ext compare HuggingFaceTB/SmolLM2-135M-Instruct --batch 16
  inductor-ext compare path/to/config.json --batch 8 --length 1024 --json result.json
"""
_EXPLAIN = """Say what would be rewritten in a training step of a Hugging Face language model, what would not,
and why. The model is built without weights, so this needs neither the GPU nor its memory.

examples:
  inductor-ext explain HuggingFaceTB/SmolLM2-135M-Instruct --gpu h100
  inductor-ext explain llama --gpu a100 --batch 1 --length 4096
"""
_CALIBRATE = """Measure this machine's GPU, in about a minute, and store its rates. They decide which rewrites
pay from then on. Nothing else should use the GPU meanwhile. CUDA_VISIBLE_DEVICES chooses among several.
"""


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _run_script(parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    words = given.script[1:] if given.script[:1] == ["--"] else given.script
    if not words:
        parser.error("name a script to run")
    if given.module:
        script.become_python(["-m", *words])
    if (path := script.find_script(words[0])) is None:
        parser.error(f"{words[0]!r} is neither a file nor a Python script on the PATH")
    script.become_python([path, *words[1:]])


def _model_and_batch(
    parser: argparse.ArgumentParser, given: argparse.Namespace, device: str, weights: str | None
) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    if not 0 <= given.ignored < 1:
        parser.error(f"--ignored must be at least 0 and below 1, not {given.ignored}")
    if given.json and (given.json.is_dir() or not os.access(given.json.parent, os.W_OK)):
        parser.error(f"cannot write a file at {given.json}")
    if find_spec("transformers") is None:
        parser.error("this command needs transformers: pip install transformers")
    sequences, length, dtype = (1, 128, "float32") if device == "cpu" else (4, 2048, "bfloat16")
    torch.manual_seed(0)
    with torch.device(device):
        try:
            config = hub.configuration(given.model)
            longest = hub.longest_sequence(config)
            if given.length and longest and given.length > longest:
                parser.error(f"--length is {given.length}, but the model has {longest} positions")
            model = hub.language_model(config, getattr(torch, given.dtype or dtype), weights)
        except Exception as error:  # transformers and the Hub's client have no common kind
            parser.error(f"cannot build {given.model!r}: {error}")
        length = given.length or min(length, longest or length)
        batch = hub.batch(config, given.batch or sequences, length, given.ignored)
    print(f"{type(model).__name__}, {given.dtype or dtype}, {given.batch or sequences} x {length} tokens", flush=True)
    return model.train(not given.forward), batch


def _show(given: argparse.Namespace, result: Comparison | Report) -> None:
    print(result)
    if given.json:
        given.json.write_text(result.to_json() + "\n", encoding="utf-8")


def _compare_model(parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, batch = _model_and_batch(parser, given, device, given.model if given.pretrained else None)
    with torch.set_grad_enabled(not given.forward):
        _show(given, compare(model, **batch))


def _explain_model(parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    if not (given.gpu or _settings.resolve().gpu or torch.cuda.is_available()):
        parser.error(f"there is no GPU here, so name one with --gpu: {', '.join(_settings.GPUS)}")
    model, batch = _model_and_batch(parser, given, "meta", None)
    with torch.set_grad_enabled(not given.forward), progress("tracing"):
        try:
            report = Backend(gpu=given.gpu).explain(model, **batch)
        except (RuntimeError, NotImplementedError) as error:
            parser.error(f"{given.model!r} cannot run without values, so try `inductor-ext compare`: {error}")
    _show(given, report)


def _calibrate(parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    from ._commands import calibrate
    from .patterns.core import cards, profiles

    if not torch.cuda.is_available():
        parser.error("there is no GPU to measure")
    identity = cards.properties_of(device := torch.device("cuda", 0)).identity
    try:
        profiles.path_of(identity).parent.mkdir(parents=True, exist_ok=True)
        print(f"{identity.name}\n{calibrate.in_words(profile := calibrate.measure(device))}")
        print(f"Stored in {profiles.store(identity, profile)}")
    except OSError as error:
        parser.error(f"cannot store the profile. XDG_CONFIG_HOME chooses the folder. {error}")


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hub, a folder, a config.json, or an architecture such as gpt2")
    parser.add_argument("--batch", type=_positive, help="sequences; by default 4, or 1 on the CPU")
    parser.add_argument("--length", type=_positive, help="tokens in each; by default up to 2048, or 128 on the CPU")
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="bfloat16, or float32 on the CPU")
    parser.add_argument("--forward", action="store_true", help="evaluate, without a backward")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the result there too")


def main() -> None:
    parser = argparse.ArgumentParser(prog="inductor-ext")
    commands, raw = parser.add_subparsers(dest="command", required=True), argparse.RawDescriptionHelpFormatter

    run = commands.add_parser("run", help="run a script with the backend installed", formatter_class=raw)
    run.usage, run.description = "%(prog)s [-m] script [argument ...]", _RUN
    run.add_argument("-m", dest="module", action="store_true", help="the script is a module, as with python -m")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a file or a launcher, and its arguments")

    versus = commands.add_parser("compare", help="measure a Hugging Face model beside stock", formatter_class=raw)
    versus.description = _COMPARE
    _add_model_arguments(versus)
    versus.add_argument("--ignored", type=float, default=0.0, metavar="SHARE", help="of the labels, from 0 to 1")
    versus.add_argument("--pretrained", action="store_true", help="load the weights, which are otherwise random")

    why = commands.add_parser("explain", help="give a GPU's verdicts on a Hugging Face model", formatter_class=raw)
    why.description = _EXPLAIN
    _add_model_arguments(why)
    why.add_argument("--gpu", type=str.lower, choices=_settings.GPUS, help="by default, this machine's")
    why.set_defaults(ignored=0.0)

    rates = commands.add_parser("calibrate", help="measure this GPU for the cost model", description=_CALIBRATE)

    given = parser.parse_args()
    acts = {"run": (run, _run_script), "compare": (versus, _compare_model), "explain": (why, _explain_model)}
    command, act = (acts | {"calibrate": (rates, _calibrate)})[given.command]
    try:
        _settings.resolve()
    except ValueError as error:
        command.error(str(error))
    act(command, given)


if __name__ == "__main__":
    main()
