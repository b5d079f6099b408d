"""Calls the model with a provider's own SDK, configured by nothing but the environment."""

import os
import sys

MODEL = os.environ["AX_MODEL"]


def with_openai():
    import openai

    client, messages = openai.OpenAI(), [{"role": "user", "content": "hi"}]
    chunks = client.chat.completions.create(model=MODEL, messages=messages, stream=True)
    print("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
    print(client.chat.completions.create(model="another", messages=messages).choices[0].message.content)
    with client.responses.stream(model=MODEL, input="hi") as stream:
        response = stream.get_final_response()
    assert response.usage.output_tokens == 5
    print(response.output_text)
    print(client.responses.create(model=MODEL, input="hi").output_text)
    assert [model.id for model in client.models.list()] == ["scripted"]
    assert client.responses.input_tokens.count(model=MODEL, input="hi").input_tokens == 10
    for call in [
        lambda: client.responses.create(model=MODEL, input="echo"),
        lambda: client.images.generate(prompt="a cat"),
    ]:
        try:
            call()
        except openai.APIStatusError as error:
            print(error.status_code, error.body["message"], dict(error.response.headers), file=sys.stderr)


def with_anthropic():
    import anthropic

    client, request = anthropic.Anthropic(), {"model": MODEL, "messages": [{"role": "user", "content": "hi"}]}
    with client.messages.stream(max_tokens=100, **request) as stream:
        print(stream.get_final_text())
    print(client.beta.messages.create(max_tokens=100, **request).content[0].text)
    assert [model.id for model in client.models.list()] == ["scripted"]
    assert client.messages.count_tokens(**request).input_tokens == 10
    for call in [
        lambda: client.messages.create(model=MODEL, max_tokens=100, messages=[{"role": "user", "content": "echo"}]),
        lambda: client.messages.batches.create(requests=[]),
    ]:
        try:
            call()
        except anthropic.APIStatusError as error:
            print(error.status_code, error.body["error"]["message"], dict(error.response.headers), file=sys.stderr)


def with_google():
    from google import genai

    client = genai.Client()
    print("".join(chunk.text or "" for chunk in client.models.generate_content_stream(model=MODEL, contents="hi")))
    print(client.models.generate_content(model=MODEL, contents="hi").text)
    print(client.interactions.create(model=MODEL, input="hi").steps[0].content[0].text)
    events = client.interactions.create(model=MODEL, input="hi", stream=True)
    print("".join(event.delta.text for event in events if event.event_type == "step.delta"))
    assert [model.name for model in client.models.list()] == ["scripted"]
    assert client.models.count_tokens(model=MODEL, contents="hi").total_tokens == 10
    for call in [
        lambda: client.models.generate_content(model=MODEL, contents="echo"),
        lambda: client.caches.create(model=MODEL),
    ]:
        try:
            call()
        except genai.errors.APIError as error:
            print(error.code, error.message, dict(error.response.headers), file=sys.stderr)


globals()[f"with_{sys.argv[1]}"]()
with open("environment", "w") as file:
    print(os.environ, file=file)
