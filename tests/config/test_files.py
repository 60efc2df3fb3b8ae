import contextlib
import json
import random

import pytest

import learners
from learners.config import files

CLEAN = """\
total_steps: 10000
rules:
  - {match: 'blocks/\\d+/.*', learner: main}
learners:
  main:
    optimizer: {name: adamw, learning_rate: 0.0001, mask: null}
"""
TOML = """\
total_steps = 10_000
rules = [{match = 'blocks/\\d+/.*', learner = "main"}]
[learners.main.optimizer]
name = "adamw"
learning_rate = 1e-4
mask = "None"
"""
PLAIN = {
    "total_steps": 10000,
    "rules": [{"match": r"blocks/\d+/.*", "learner": "main"}],
    "learners": {"main": {"optimizer": {"name": "adamw", "learning_rate": 1e-4, "mask": None}}},
}


@pytest.fixture
def load(tmp_path):
    def load(content, name="recipe.yaml", overrides=()):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return learners.load_config(tmp_path / name, overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.replace("0.0001", text) for text in ("1e-4", "1.0E-4", '"0.0001"', ".0001")),
        *(CLEAN.replace("10000", text) for text in ("10_000", "1e4", "1.0E4", "'10000'")),
        CLEAN.replace("null", "None"),
        CLEAN.replace("adamw", "AdamW"),
        *(f"{CLEAN}clip_global_norm: {text}" for text in ("inf", ".inf", "None", "~")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        CLEAN.replace("\n", "\r\n"),
        f"# größe\n---\n{CLEAN}...\n",
        CLEAN.replace("{name: adamw,", "{<<: &base {name: adamw, learning_rate: 1},"),
    ],
)
def test_the_same_config_however_it_is_written(load, content):
    assert load(content) == learners.load_config(PLAIN)


def test_merge_keys_may_repeat_and_chain(load):
    merged = (
        "{a: &a {p: 1e-1}, b: &b {q: 2026-01-02}, both: {<<: *a, <<: *b}, c: [&c {<<: *a, p: 2}], d: {<<: *c, r: 3}}"
    )
    found = load(f"vars: {merged}\n{CLEAN}").vars
    assert (found["both"], found["d"]) == ({"p": 0.1, "q": "2026-01-02"}, {"p": 2, "r": 3})
    assert load(f"vars: {{<<: {{p: 1}}, <<: [{{p: 2}}, {{p: 3}}]}}\n{CLEAN}").vars == {"p": 2}


def test_json_and_toml(load):
    assert load(json.dumps(PLAIN).encode("utf-16"), "a.json") == load(TOML.encode("utf-8-sig"), "a.toml") == load(CLEAN)
    assert load(TOML.replace("\n", "\r"), "a.toml") == load(CLEAN)
    assert (
        load(json.dumps({"$schema": "s.json", **PLAIN}, indent="\t"), "a.json") == load(TOML, "a.toml") == load(CLEAN)
    )


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
ECHO = "vars:\n  a0: xx\n" + "".join(f"  a{n + 1}: '${{vars.a{n}}}${{vars.a{n}}}'\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", CLEAN + "total_steps: 5", "line 7: found duplicate key total_steps"),
        ("a.yaml", CLEAN.replace("  main:", "\tmain:"), "line 5: .*tab.*spaces"),
        ("a.yaml", CLEAN.replace("'", '"'), "line 3: .*single quotes"),
        ("a.yaml", CLEAN.replace("'", '"').replace("\\d", "\\b"), r"rules\[0\].match: .*single quotes"),
        ("a.yaml", CLEAN.replace("0.0001", "0,001"), "line 6: .*with a point"),
        ("a.yaml", CLEAN.replace("0.0001", "0,5"), "comma inside a number"),
        ("a.yaml", CLEAN + "clip_global_norm: 0,001", "clip_global_norm: .*with a point"),
        ("a.yaml", CLEAN.replace("\\d+", "("), r"rules\[0\].match: .*not a valid regex"),
        ("a.yaml", CLEAN.replace("blocks", "*"), "not globs"),
        ("a.yaml", CLEAN.replace("0.0001", "'${vars.lr}'"), "learning_rate: .*vars.lr"),
        ("a.yaml", CLEAN.encode() + b"# \xe9", "position 154.*Save the file as UTF-8"),
        ("a.yaml", CLEAN.encode("utf-16-be"), "Save the file as UTF-8"),
        ("a.toml", TOML.encode("utf-16"), "Save the file as UTF-8"),
        ("a.yaml", CLEAN.replace("10000", "010_000"), "line 1: '010_000' would be read as an octal"),
        ("a.yaml", CLEAN.replace("10000", "1:30"), "line 1: '1:30' would be read as a number in base 60"),
        ("a.yaml", "", "empty"),
        ("a.yaml", "# nothing\n", "empty"),
        ("a.yaml", "words", "expected a mapping"),
        ("a.yaml", "extends: a.yaml", "cycle"),
        ("a.yaml", "extends: defualt", "Did you mean 'default'"),
        ("a.yaml", CLEAN + "#" * 2**20, "1 MiB"),
        ("a.yaml", "a: " + "[" * 5000, "50 levels"),
        ("a.yaml", BOMB, "aliases expand"),
        ("a.yaml", ECHO + CLEAN, "interpolations expand"),
        ("a.yaml", "a: !!python/object/apply:os.getcwd []", "line 1: tags such as '!!python"),
        ("a.json", '{"rules": [], "rules": []}', "duplicate key rules"),
        ("a.json", '{"rules": "\\d"}', "line 1.*backslash"),
        ("a.json", '{"rules": [\n{},\n]}', "line [23] .*trailing comma"),
        ("a.json", '{"rules": [],\n\n"vars": {"a": 1,  }}', "line 3 .*trailing comma"),
        ("a.json", '{"rules": [],\n// why\n}', "line 2 .*comments"),
        ("a.json", '/* why */ {"rules": []}', "line 1 .*comments"),
        ("a.json", '{"rules": []}\n# why', "line 2 .*comments"),
        ("a.json", "{'rules': []}", "line 1 .*double quotes"),
        ("a.json", '{\n\xa0"rules": []}', "line 2: .*non-breaking space"),
        ("a.toml", TOML.replace("name = ", "name\xa0= "), "line 4: .*non-breaking space"),
        ("a.yaml", f"```yaml\n{CLEAN}```", "Markdown fence"),
        ("a.yaml", "a: &a [*a]", "50 levels"),
        ("a.yaml", MERGES, "aliases expand|a0: unknown key"),
        ("a.json", "[" * 100_000, "50 levels"),
        ("a.toml", "a = 1\na = 2\n", "line 2"),
    ],
    ids=lambda value: repr(value)[-24:],
)
def test_a_broken_file_is_named_with_its_cause(load, name, content, message):
    with pytest.raises(learners.ConfigError, match=message) as caught:
        load(content, name)
    assert name in str(caught.value)


@pytest.mark.parametrize("space", ["\xa0", "\u202f"])
def test_an_odd_space_in_place_of_any_other_is_named_or_harmless(load, space):
    text = CLEAN.replace("learner: main", "exclude:  .*/bias , learner: main")
    named = 0
    for index in (index for index, character in enumerate(text) if character == " "):
        try:
            assert load(text[:index] + space + text[index + 1 :]) == load(text)
        except learners.ConfigError as error:
            assert "non-breaking space" in str(error).splitlines()[0]
            named += 1
    assert named > 20


def test_an_odd_space_may_stand_in_a_comment_or_in_text(load):
    assert load(f"# a\xa0b\nvars: {{note: a\xa0b}}\n{CLEAN}").vars == {"note": "a\xa0b"}


def test_extends_vars_and_overrides(load):
    load(CLEAN.replace("0.0001", "'${vars.lr}'") + "vars: {lr: 1}", "base.yaml")
    child = "extends: base.yaml\nrules: [{learner: main}]\nlearners: {main: {optimizer: {b1: 0.5}}}"
    config = load(child, overrides=["vars.lr=1e-3", "rules[0].ndim=[1,2]", "averages.ema.decay=0.9"]).to_dict()
    assert config["rules"] == [{"learner": "main", "ndim": [1, 2]}]
    assert config["learners"]["main"]["optimizer"] == {"name": "adamw", "learning_rate": 1e-3, "b1": 0.5, "mask": None}
    assert config["averages"] == {"ema": {"decay": 0.9}}
    for override, message in (("vars.rl=1", "no variable 'rl'"), ("rules.3.match=a", "no index"), ("lr", "key=value")):
        with pytest.raises(learners.ConfigError, match=message):
            load(child, overrides=[override])


def test_null_removes_an_inherited_average_and_no_other(load):
    assert list(load("extends: maxtext\naverages: {swa: {decay: 0.5}}").averages) == ["ema", "swa"]
    assert list(load("extends: maxtext\naverages: {ema: null, swa: {decay: 0.5}}").averages) == ["swa"]
    assert not learners.load_config("maxtext", ["averages.ema=null"]).averages
    with pytest.raises(learners.ConfigError, match=r"averages\.emma"):
        load("extends: maxtext\naverages: {emma: null}")


def test_all_mistakes_are_reported_at_once_each_with_its_file(load, tmp_path):
    (tmp_path / "base.yaml").write_text(CLEAN.replace("mask", "maks").replace("learner: main", "learner: x"))
    with pytest.raises(learners.ConfigError) as caught:
        load("extends: base.yaml\nskipp: {}\naverages: {ema: {decay: 2, period: 0}}", overrides=["microbatches=0"])
    places = {tuple(line.rpartition("/")[2].split(": ")[:2]) for line in str(caught.value).splitlines()}
    assert places == {
        ("base.yaml", "rules[0].learner"),
        ("base.yaml", "learners.main.optimizer.maks"),
        ("recipe.yaml", "skipp"),
        ("recipe.yaml", "averages.ema.decay"),
        ("recipe.yaml", "averages.ema.period"),
        ("override 'microbatches=0'", "microbatches"),
    }


RECIPES = sorted(files.RECIPES.glob("*.yaml"))


@pytest.mark.parametrize(
    "source", [*RECIPES, PLAIN | {"vars": {"text": r"\${not.a.reference}", "e": "1e3"}}], ids=lambda x: str(x)[-16:]
)
def test_a_config_is_written_and_read_back_equal(source, tmp_path):
    config = learners.load_config(source)
    config.save(tmp_path / "out.yaml")
    assert learners.load_config(tmp_path / "out.yaml") == config


JUNK = [
    None,
    True,
    -1,
    0,
    1e400,
    10**30,
    2.5,
    "",
    "x",
    "5%",
    "${",
    "${a}",
    "???",
    "(",
    [],
    [[]],
    [1, "a"],
    {},
    {1: 2},
    {None: 1},
]
JUNK += [
    {"name": "adam"},
    {"name": 3},
    {"name": "join_schedules", "schedules": [], "boundaries": []},
    "1e999 epochs",
    "²",
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_mutated_config_gives_a_config_or_a_config_error(seed, load):
    rng, outcomes = random.Random(seed), []
    for _ in range(40):
        recipe = rng.choice(RECIPES)
        tree, text = files.read_file(recipe), recipe.read_text()
        node = tree
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.2:
                break
            node = node[key]
        node[key] = rng.choice(JUNK)
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice([*"\t\n\0:-[]{}*&!|>'\"%@`#?,$", "${", "é", ""]) + text[at + rng.randrange(3) :]
        for attempt, source in ((learners.load_config, tree), (load, text)):
            outcomes.append(None)
            with contextlib.suppress(learners.ConfigError):
                outcomes[-1] = hash(attempt(source))
    assert None in outcomes
    assert any(outcomes)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "{extends: default, total_steps: 10.000}"),
        ("a.yaml", "{extends: default, vars: {n: 10.000}, total_steps: '${vars.n} * 2'}"),
        ("a.yaml", "{extends: default, averages: {ema: {start_step: 10.000 steps}}}"),
        ("a.json", '{"extends": "default", "total_steps": 10.000}'),
        ("a.toml", 'extends = "default"\ntotal_steps = 10.000'),
    ],
)
def test_a_count_that_may_mean_thousands_is_refused(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(learners.ConfigError, match="10.000 may mean 10 or 10 thousand"):
        learners.load_config(tmp_path / name)


def test_a_real_number_may_end_in_three_zeros():
    config = learners.load_config("default", ["clip_global_norm=10.000", "total_steps=1000.0"])
    assert (config.clip_global_norm, config.total_steps) == (10, 1000)
