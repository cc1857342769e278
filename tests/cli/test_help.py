"""Help leads with examples and the common flags, and `--help-all` has the rest."""

import re
import shlex

FLAG = re.compile(r"^  (?:-\w, )?(--[\w-]+)", re.MULTILINE)


def commands_of(shardprof):
    return re.findall(
        r"^## shardprof (\w+)$", shardprof.run("reference", "markdown").stdout, re.MULTILINE
    )


def test_every_command_is_listed_once_under_a_task(shardprof):
    listed = re.findall(r"^  (\w+)  +[A-Z]", shardprof.run("--help").stdout, re.MULTILINE)
    assert sorted(listed) == sorted(commands_of(shardprof))
    assert listed[:2] == ["tune", "profile"]


def test_help_all_has_every_flag_of_the_reference_and_help_has_few(shardprof):
    pages = shardprof.run("reference", "markdown").stdout.split("\n## shardprof ")[1:]
    for page in pages:
        command = page.partition("\n")[0].split()
        short, whole = (shardprof.run(*command, flag).stdout for flag in ("--help", "--help-all"))
        assert set(FLAG.findall(whole)) == set(re.findall(r"\| `(?:-\w, )?(--[\w-]+)", page))
        assert len(FLAG.findall(short)) <= 18
        assert ("--help-all" in short) == (short != whole)
        assert not re.search(r"TEXT:|:\{|\{false\}", whole)
        assert max(map(len, whole.splitlines())) <= 100


def test_every_example_is_a_command_line_that_parses(shardprof):
    for command in commands_of(shardprof):
        examples = re.findall(
            r"^  shardprof (.*)", shardprof.run(command, "--help").stdout, re.MULTILINE
        )
        assert 2 <= len(examples) <= 3
        for example in examples:
            # The parser names the arguments that it does not know, once it has taken the others.
            refusal = shardprof.error(*shlex.split(example), "--no-such-flag", status=2)
            assert re.search(r"argument was not expected: --no-such-flag;", refusal), example
