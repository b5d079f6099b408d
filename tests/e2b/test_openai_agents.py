"""The OpenAI Agents SDK, which is installed beside the older of E2B's SDKs. Its tracing is off."""

import asyncio
from typing import Any

from scripted import Model
from servers import IS_OLD_SDK, Server

if IS_OLD_SDK:
    from agents import OpenAIChatCompletionsModel, RunConfig, Runner, set_tracing_disabled
    from agents.extensions.sandbox import E2BSandboxClient, E2BSandboxClientOptions
    from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
    from agents.sandbox.capabilities import Shell
    from agents.sandbox.entries import File
    from openai import AsyncOpenAI

    def test_an_agent_with_a_shell_works_on_its_files_and_its_commands_are_in_the_log(server: Server) -> None:
        def script(request: Any) -> Any:
            results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
            commands = [{"cmd": "tr a-z A-Z < task.txt > answer.txt"}, {"cmd": "cat answer.txt; exit", "tty": True}]
            return ("exec_command", commands[len(results)]) if len(results) < 2 else results[-1]

        set_tracing_disabled(True)
        with Model() as model:
            model.script = script
            agent = SandboxAgent(
                name="worker",
                model=OpenAIChatCompletionsModel("scripted", AsyncOpenAI(base_url=f"{model.url}/v1", api_key="none")),
                default_manifest=Manifest(entries={"task.txt": File(content=b"from the manifest")}),
                capabilities=[Shell()],
            )
            options = E2BSandboxClientOptions("e2b", metadata={"agent": "openai"})
            config = RunConfig(
                sandbox=SandboxRunConfig(client=E2BSandboxClient(), options=options), tracing_disabled=True
            )
            result = asyncio.run(Runner.run(agent, "Shout the task.", run_config=config))
        assert "FROM THE MANIFEST" in result.final_output
        name = server.ax("get", "sandboxes", "-l", "agent=openai", "-o", "name").strip()
        assert "tr a-z A-Z" in server.ax("events", name, "-o", "json")
