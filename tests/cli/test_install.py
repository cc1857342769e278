"""What `cmake --install` gives, and the reference in its forms."""

import os
import pty
import select
import shutil
import subprocess

import pytest

from support.product import HANG_S, PROGRAM, ROOT


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after it was installed, and without its copy of the toolchain's libraries."""
    folder = tmp_path_factory.mktemp("install")
    install = ["cmake", "--install", PROGRAM.parents[1], "--prefix", folder / "first"]
    subprocess.run([*install, "--component", "Unspecified"], check=True, capture_output=True)
    return (folder / "first").rename(folder / "moved")


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_the_prefix_has_its_own_exporter_presets_and_example(prefix, shardprof):
    def run(*arguments):
        return shardprof.finish(shardprof.start_command([prefix / "bin/shardprof", *arguments]))

    links = {path.name: str(path.readlink()) for path in prefix.rglob("*") if path.is_symlink()}
    assert links == {"sched-pipeline": "shardprof"}
    shardprof.env = {"PATH": "/usr/bin:/bin", "XDG_CACHE_HOME": str(shardprof.folder / "cache")}
    model = ["-m", "facebook/deit-tiny-distilled-patch16-224", "--random-weights"]
    run("profile", *model, "-b", 1, "-i", 1, "-L", 2, "-o", "results.yml")
    assert list(shardprof.rows()) == [1, 2]
    example = prefix / "share/shardprof/configs/clusters/example.yml"
    assert "Bottleneck" in run("plan", "--cluster", example).stdout


@pytest.mark.parametrize("program", ["shardprof", "shardprof-worker", "shardprof-fleet"])
def test_a_program_prefers_the_prefixs_libraries_to_the_checkouts(prefix, tmp_path, program):
    own = tmp_path / "libexec/shardprof/lib"
    own.mkdir(parents=True)
    (own / "libstdc++.so.6").symlink_to(ROOT / ".toolchain/lib/libstdc++.so.6")
    shutil.copytree(prefix / "bin", tmp_path / "bin")
    assert "/libexec/shardprof/lib/libstdc++.so.6" in output_of("ldd", tmp_path / "bin" / program)


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("f", ["fleet"]),
        ("convert ''", ["models", "device-types", "pipedream"]),
        ("convert models --over", ["--overwrite"]),
        ("profile --spawn ''", ["fork", "exec"]),
        ("show --format = j", ["json"]),
        ("fleet --keep", ["--keep-binding"]),
        ("profile -o ''", []),
    ],
)
def test_bash_completes(prefix, words, offered):
    script = f"""source {prefix}/share/bash-completion/completions/shardprof
        COMP_WORDS=(shardprof {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _shardprof; echo "${{COMPREPLY[@]}}"
    """
    assert output_of("bash", "-c", script).split() == offered


@pytest.mark.skipif(not shutil.which("zsh"), reason="zsh is not installed")
def test_zsh_completes(prefix, tmp_path):
    (tmp_path / ".zshrc").write_text(
        f"fpath=({prefix}/share/zsh/site-functions $fpath); autoload compinit; compinit -u\n"
        'shardprof() { print -r "ran:${*}:end"; exit }\n'
    )
    (tmp_path / "mine.yml").touch()
    ours, theirs = pty.openpty()
    env = {**os.environ, "ZDOTDIR": str(tmp_path), "TERM": "xterm"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(
        ["zsh", "-d", "-i"], cwd=tmp_path, env=env, start_new_session=True, **streams
    ) as shell:
        seen = b""

        def read_until(text):
            nonlocal seen
            while text not in seen:
                assert select.select([ours], [], [], HANG_S)[0]
                seen += os.read(ours, 4096)

        try:
            read_until(b"\x1b[?2004h")  # the line editor is ready
            os.write(ours, b"shardprof conv\tmod\t--overw\t-i mi\t\n")
            read_until(b":end")
        finally:
            shell.kill()
    assert b"ran:convert models --overwrite -i mine.yml:end" in seen


@pytest.mark.skipif(not shutil.which("man"), reason="man is not installed")
def test_the_man_page_has_every_commands_flags(prefix):
    page = prefix / "share/man/man1/shardprof.1"
    finished = subprocess.run(
        ["man", "--warnings", "-l", page], check=True, capture_output=True, text=True
    )
    assert finished.stderr == ""
    assert all(
        text in finished.stdout for text in ("shardprof convert pipedream", "--keep-binding")
    )


def test_the_reference_in_the_docs_is_current(shardprof):
    assert shardprof.run("reference", "markdown").stdout == (ROOT / "docs/cli.md").read_text(), (
        "run `make docs`"
    )
