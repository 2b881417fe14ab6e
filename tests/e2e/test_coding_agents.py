"""The real Codex CLI and Claude Code, set up as the manual says, with a scripted model."""

import json
import os
import subprocess

import pytest
from harness import program
from scripted_model import scripted_model, xml_call

pytestmark = pytest.mark.slow
DONE, SUMMARY = "The beds are watered.", "<summary>Some beds were counted.</summary>"
# Commands whose output has about 1,200 and 4,000 tokens.
SHORT, LONG = "yes wet bed | head -n 400", "seq 1000 1800"


def run(command, folder, **environment):
    home, work = folder / "home", folder / "work"
    for path in (home / ".codex", work):
        path.mkdir(parents=True, exist_ok=True)
    environment |= {"HOME": str(home), "PATH": os.environ["PATH"]}
    result = subprocess.run(
        command,
        cwd=work,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    return result.stdout + result.stderr


class Codex:
    @staticmethod
    def shell(command):
        return xml_call("exec_command", cmd=command)

    @staticmethod
    def asks_for_summary(headers, body):
        return json.loads(headers["x-codex-turn-metadata"])["request_kind"] == "compaction"

    @staticmethod
    def work(url, folder, context=None, resume=False):
        settings = [
            "model_provider=paceline",
            f'model_providers.paceline={{name="Paceline",base_url="{url}/v1"}}',
            "check_for_update_on_startup=false",
            "analytics.enabled=false",
            "features.plugins=false",
            "sandbox_mode=danger-full-access",
            *([f"model_context_window={context}"] if context else []),
        ]
        flags = [part for setting in settings for part in ("-c", setting)]
        task = ["resume", "--last", "Go on."] if resume else ["Water the beds."]
        return run([program("codex"), "exec", "--skip-git-repo-check", "-m", "m", *flags, *task], folder)


class ClaudeCode:
    @staticmethod
    def shell(command):
        return xml_call("Bash", command=command)

    @staticmethod
    def asks_for_summary(headers, body):
        return "<summary>" in json.dumps(body["messages"][-2:]) and SUMMARY[9:-10] not in json.dumps(body)

    @staticmethod
    def work(url, folder, context=None, resume=False):
        environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none", "ANTHROPIC_DEFAULT_HAIKU_MODEL": "m"}
        environment |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
        environment |= {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context)} if context else {}
        task = ["--continue", "-p", "Go on."] if resume else ["-p", "Water the beds."]
        return run([program("claude"), *task, "--model", "m", "--allowedTools", "Bash"], folder, **environment)


@pytest.mark.parametrize("agent", [Codex, ClaudeCode])
def test_a_task_with_a_call_is_done_and_its_second_turn_is_cached(agent, smollm2, tmp_path):
    sayings = {"call": agent.shell("echo wet > beds.txt"), "done": DONE}

    def choose(headers, body, exchanges):
        return "done" if exchanges else "call"

    with scripted_model(tmp_path / "model", smollm2 / "tokenizer.json", sayings, choose) as (url, exchanges):
        output = agent.work(url, tmp_path)
    assert [exchange.status for exchange in exchanges] == [200, 200], exchanges[-1].text
    assert DONE in output and (tmp_path / "work" / "beds.txt").read_text() == "wet\n"
    assert exchanges[1].reuse() > 0.9


@pytest.mark.parametrize(
    ("agent", "context", "is_told", "command"),
    [(Codex, 12288, True, SHORT), (Codex, 12288, False, LONG), (ClaudeCode, 24576, False, LONG)],
)
def test_a_full_context_is_shortened(agent, context, is_told, command, smollm2, tmp_path):
    sayings = {"call": agent.shell(command), "summary": SUMMARY, "done": DONE}

    def choose(headers, body, exchanges):
        if agent.asks_for_summary(headers, body):
            return "summary"
        return "done" if any((past.said, past.status) == ("summary", 200) for past in exchanges) else "call"

    model = scripted_model(tmp_path / "model", smollm2 / "tokenizer.json", sayings, choose, "--max-model-len", context)
    with model as (url, exchanges):
        output = agent.work(url, tmp_path, context if is_told else None)
        if agent is Codex and not is_told:
            # It ends the turn that overflowed, and shortens the conversation at the next.
            assert "ran out of room" in output
            output = agent.work(url, tmp_path, resume=True)
    assert DONE in output and (exchanges[-1].said, exchanges[-1].status) == ("done", 200), output
