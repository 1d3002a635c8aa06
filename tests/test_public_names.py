"""What the library and the commands offer. All that release 0.1.0 documented must stay."""

import dataclasses
import importlib
import inspect

import click
import pytest

import bigcount
from bigcount_cli.main import cli

PARAMETERS = {
    "adapt": "source out diameter spacing channel minutes seed size device running",
    "convert": ("source out spacing channel scenes timepoints box level axes workers scheduler client wait progress"),
    "count": (
        "source diameter spacing channel scenes timepoints box level axes out table labels regions region_names "
        "method model threshold block device workers scheduler client wait progress"
    ),
    "describe": "source axes",
    "draw_audit": "out source boxes more seed diameter progress",
    "evaluate": "sources rule diameter spacing marker_channels",
    "export": "results to out title single_stack",
    "map_points": "registration points to out",
    "register": (
        "sections out reference method gamma stiffness cells size spacing device workers scheduler client wait progress"
    ),
    "score_audit": "out marks",
    "synthesise": "out volumes shape diameter nuclei spcyclegan seed device progress",
    "train_counter": "out recipe settings pairs device running",
    "train_spcyclegan": "source out recipe diameter spacing channel device running",
    "warp": "registration sections out labels workers scheduler client wait progress",
}
ATTRIBUTES = {
    "Audit": "total interval precision recall summary",
    "AuditPage": "path boxes detections census seed summary",
    "Batch": "rows summaries counts failures",
    "BigcountError": "",
    "Evaluation": "rule pairs overall mape summary",
    "Registration": "path volume alignment table summary",
    "Result": "count summary nuclei regions labels",
}
OPTIONS = {
    "adapt": (
        "-o --out --diameter --spacing --channel --minutes --size=auto,small,published --seed --device=auto,cpu,cuda"
    ),
    "audit": "--marks --boxes --more --seed --input --diameter --json",
    "convert": ("-o --out --spacing --channel --scene --time --box --level --axes --workers --scheduler --wait"),
    "count": (
        "-o --out --diameter --spacing --channel --scene --time --box --level --axes "
        "--method=gan,watershed,objects --model --threshold --labels --regions --region-names --table=csv,parquet "
        "--block --device=auto,cpu,cuda --workers --scheduler --wait --dry-run --json"
    ),
    "demo": "-o --out",
    "evaluate": "--rule=centre,overlap,mutual --diameter --spacing --marker-channels --json",
    "export": "--to=napari,fiji,brainglobe -o --out --title --single-stack",
    "info": "--axes --json",
    "map-points": "--to=volume,section -o --out",
    "register": (
        "-o --out --reference --method=simultaneous,references,consecutive,sequential,affine --gamma --lambda "
        "--cells --size --spacing --device=auto,cpu,cuda --workers --scheduler --wait --json"
    ),
    "synth": "-o --out --volumes --shape --diameter --nuclei --spcyclegan --seed --device=auto,cpu,cuda",
    "train counter": (
        "-o --out --preset=default,paper --pairs --steps --seed --batch --adversarial-weight --checkpoint-every "
        "--workers --device=auto,cpu,cuda"
    ),
    "train spcyclegan": (
        "-o --out --diameter --spacing --channel --size=auto,small,published --steps --minutes --seed "
        "--spatial-weight --checkpoint-every --device=auto,cpu,cuda"
    ),
    "warp": "-o --out --labels --workers --scheduler --wait",
    "": "--version",
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_released_function_keeps_its_parameters(name):
    parameters, released = inspect.signature(getattr(bigcount, name)).parameters, PARAMETERS[name].split()
    assert set(released) <= set(parameters)
    assert next(iter(parameters)) == released[0]


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_released_class_keeps_its_attributes(name):
    kind = getattr(bigcount, name)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    assert set(ATTRIBUTES[name].split()) <= {*dir(kind), *fields}


@pytest.mark.parametrize(("module", "name"), [("synthetic.scene", "simulate"), ("io.sources", "open_volume")])
def test_what_the_released_examples_import_stays_at_its_path(module, name):
    assert getattr(importlib.import_module(f"bigcount.{module}"), name) is getattr(bigcount, name)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_released_command_keeps_its_options_and_their_choices(name):
    command = cli
    for word in name.split():
        command = command.commands[word]
    options = {flag: each for each in command.params if isinstance(each, click.Option) for flag in each.opts}
    for flag, _, choices in (option.partition("=") for option in OPTIONS[name].split()):
        assert flag in options
        assert not choices or set(choices.split(",")) <= set(options[flag].type.choices)


@pytest.mark.parametrize("function", [bigcount.count_all, bigcount.forecast], ids=lambda function: function.__name__)
def test_the_functions_for_many_volumes_show_the_keywords_of_count(function):
    sources, *keywords = inspect.signature(function).parameters.values()
    assert (sources.name, sources.kind) == ("sources", inspect.Parameter.VAR_POSITIONAL)
    assert keywords == list(inspect.signature(bigcount.count).parameters.values())[1:]
    with pytest.raises(TypeError, match="unexpected keyword argument 'diametre'"):
        function("absent.tif", diametre=10)


def test_dir_shows_every_public_name_and_each_has_a_docstring():
    added = ["Volume", "load", "open_volume", "simulate"]
    assert {*PARAMETERS, *ATTRIBUTES, "count_all", "forecast", *added} <= set(bigcount.__all__) <= set(dir(bigcount))
    assert [name for name in bigcount.__all__ if not getattr(bigcount, name).__doc__] == []
