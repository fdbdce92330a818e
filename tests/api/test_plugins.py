import math
import sys

import pytest
import torch
from torch import nn

import fulmen
from checks import assert_same, kernel_count, strict
from fulmen import plugins, recipes
from fulmen.core.recipe import Lookaside
from fulmen.transforms import LORATransform


@pytest.fixture(autouse=True)
def registries_restored(monkeypatch):
    for registry in (plugins._plugins, recipes._recipes, fulmen.extend._registered):
        monkeypatch.setattr(registry, "entries", dict(registry.entries))
    monkeypatch.setattr(fulmen.Recipe, "_by_module", dict(fulmen.Recipe._by_module))


class Marker(fulmen.Transform):
    def __init__(self, name):
        self.name = name


class Marks(fulmen.Plugin):
    def __init__(self, name="plain", policy=fulmen.PluginPolicy.PRE, **config):
        self.name, self.policy, self.config = name, policy, config

    def setup_transforms(self):
        return [Marker(self.name)]

    def setup_config(self):
        return self.config


class MarkingRecipe(fulmen.Recipe):
    def setup_transforms(self):
        return [Marker("recipe")]


def marks(compiled):
    return [transform.name for transform in fulmen.list_transforms(compiled)]


def test_plugins_come_before_or_after_the_recipe_which_is_left_as_it_was():
    recipe = MarkingRecipe(plugins=Marks("own"))
    compiled = fulmen.compile(torch.sin, recipe, [Marks("late", fulmen.PluginPolicy.POST), Marks], fullgraph=True)
    compiled(torch.ones(2))
    assert (marks(compiled), kernel_count(compiled)) == (["own", "plain", "recipe", "late"], 1)
    assert marks(recipe.apply(torch.sin)) == ["own", "recipe"]


def test_plugins_that_disagree_are_refused_before_the_model_changes():
    class Adapts(fulmen.Plugin):
        def setup_transforms(self):
            return [LORATransform(r=1)]

    class Jealous(fulmen.Plugin):
        def validate(self, model, plugins):
            if plugins:
                raise ValueError(f"not beside {type(plugins[0]).__name__}")

    model = nn.Linear(2, 2)
    for others, message in [
        ([Marks(cuda_graphs=False), "reduce-overhead"], "Marks and ReduceOverhead set cuda_graphs"),
        ([Jealous()], "not beside Adapts"),
        ([Marks(cache="sometimes")], "cache must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            fulmen.compile(model, plugins=[Adapts(), *others])
        assert not hasattr(model, "lora_a")


def test_auto_selects_by_the_most_derived_class_and_the_longest_prefix():
    class Child(nn.Linear):
        pass

    fulmen.Recipe.register("torch.nn")(recipes.BaseRecipe)
    fulmen.Recipe.register("torch.nn.modules.linear")(MarkingRecipe)
    fulmen.Recipe.register("torch.nn.modules.act")(MarkingRecipe)
    assert [marks(fulmen.compile(model)) for model in (Child(1, 1), nn.ReLU(), abs)] == [["recipe"], [], []]


def test_a_recipe_chooses_its_fuser():
    without = recipes.BaseRecipe()
    without.executor_names.remove("cpu_fusion")
    for recipe, kernels in ((recipes.BaseRecipe(fuser=None), 0), (without, 0), ("default", 1)):
        compiled = fulmen.compile(lambda x: x.sin() + 1, recipe, fullgraph=True)
        compiled(torch.ones(2))
        assert kernel_count(compiled) == kernels


def test_an_installed_package_adds_names(tmp_path, monkeypatch):
    (tmp_path / "extras-1.dist-info").mkdir()
    (tmp_path / "extras-1.dist-info/METADATA").write_text("Name: extras\nVersion: 1\n")
    (tmp_path / "extras-1.dist-info/entry_points.txt").write_text(
        "[fulmen.plugins]\nextra = extras:Extra\nbroken = extras:Missing\n"
        "[fulmen.recipes]\nbare = extras:Bare\n[fulmen.executors]\nidle = extras:idle\n"
    )
    (tmp_path / "extras.py").write_text(
        "import fulmen\nidle = fulmen.extend.OperatorExecutor('idle')\n"
        "class Extra(fulmen.Plugin):\n  def setup_config(self): return {'cache': 'no caching'}\n"
        "class Bare(fulmen.Recipe):\n  def setup_executors(self): return ['idle']\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert "extra" in plugins.get_plugin_names() and "extras" not in sys.modules
    compiled = fulmen.compile(torch.sin, "bare", "extra", fullgraph=True)
    for _ in range(2):
        compiled(torch.ones(1))
    assert (fulmen.cache_misses(compiled), kernel_count(compiled)) == (2, 0)
    with pytest.raises(ImportError, match="'broken' from extras:Missing"):
        fulmen.compile(torch.sin, plugins="broken")
    del sys.modules["extras"]


def test_a_lookaside_replaces_functions_builtins_and_methods():
    def unreadable(x):
        return x.clone().apply_(math.exp)

    def fn(x):
        return unreadable(x).sin() * math.floor(2.5)

    lookasides = [
        Lookaside(unreadable, lambda x: x.exp()),
        Lookaside(math.floor, math.ceil),
        Lookaside(torch.Tensor.sin, lambda x: x.sin() + 1),
    ]
    x = torch.randn(3)
    assert_same(strict(fn, lookasides=lookasides)(x), (x.exp().sin() + 1) * 3)
    with pytest.raises(TypeError, match="not one object's method"):
        Lookaside(nn.ReLU().forward, abs)
