"""Set-up and long commands, in sh blocks, do not run. What they name must exist all the same."""

import configparser
import re
import shlex
from itertools import takewhile

from simmesh.cli.main import COMMANDS
from tests.docs.pages import ROOT
from tests.docs.running import run_command

_OURS = ("benchmarks", "docs", "examples", "golden", "kernels_cupy", "simmesh", "stacks", "tests")


def unknown_names(script):
    """The make targets, files, extras, commands and flags in a script that are not there."""
    for line in script.replace("\\\n", " ").splitlines():
        for command in re.split(r" (?:&&|\|\|?|;) ", line):
            words = shlex.split(command, comments=True)
            programs = [word.removeprefix(".venv/bin/") for word in words]
            yield from filter(_is_missing_file, words)
            yield from (extra for word in words for extra in _unknown_extras(word))
            if "make" in programs:
                yield from _unknown_targets(words[programs.index("make") + 1 :])
            if "simmesh" in programs and not {"cd", "clone", "install", "mypy"} & set(words):
                yield from _unknown_flags(words[programs.index("simmesh") + 1 :])


def _is_missing_file(word):
    path = word.partition("::")[0].rstrip("/")
    ours = "/" in word and path.split("/")[0] in _OURS
    return ours and not any(ROOT.glob(path))


def _unknown_extras(word):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = re.fullmatch(r"(?:\.|simmesh)\[(.*)\]", word)
    return set(found[1].split(",") if found else ()) - set(setup["options.extras_require"])


def _unknown_targets(words):
    makefile = ROOT / "Makefile"
    rules = re.findall(r"^([\w\- ]+):", makefile.read_text() if makefile.exists() else "", re.M)
    targets = " ".join(rules).split()
    return [word for word in words if re.fullmatch(r"[a-z][\w-]*", word) and word not in targets]


def _unknown_flags(words):
    if words and not words[0].startswith("-") and words[0] not in COMMANDS:
        return words[:1]
    command = words[: 2 if words[:1] == ["golden"] else 1]
    _, usage = run_command(" ".join(["simmesh", *(w for w in command if w[0] != "-"), "--help"]))
    ours = takewhile(lambda word: word != "--", words)  # the rest is the recorded command
    flags = [word.partition("=")[0] for word in ours if word.startswith("--")]
    return [flag for flag in flags if flag not in re.findall(r"--[\w-]+", usage)]
