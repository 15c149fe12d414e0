"""For the released code: fills a store, prints what its clients saw, and dies in the midst of approved calls."""

import asyncio
import base64
import json
import os
import sys

from roundel import Session
from tests.stores.released.app import GATED, App, asked_in, yes_to
from tests.support.agui import CALLERS, approve, user
from tests.support.serving import until

PICK = {"name": "pick", "description": "Pick a colour", "parameters": {"type": "object", "properties": {}}}


async def conversations(app):
    desk = app.agui("desk")
    await desk.run(user("one", "One"), thread="branches", runId="first", state={"cart": [1]})
    await desk.run(user("two", "Two"), thread="branches", runId="second")
    await desk.run(user("two", "Two, edited"), thread="branches")
    await app.agui("desk", "bob").run(user("one", "Bob's"), thread="branches")
    await app.host.issue_file(CALLERS["ada"], "file-1")
    source = {"type": "data", "value": base64.b64encode(b"picture" * 2000).decode(), "mimeType": "image/png"}
    await app.say("desk", "picture", [{"type": "text", "text": "See"}, {"type": "image", "source": source}])
    await app.say("desk", "deleted", "A secret")
    await desk.request("DELETE", "/threads/deleted")
    await app.say("desk", "frontend", "use pick", tools=[PICK])
    for text in ("a", "b"):
        await app.say("notes", "t", text)
        await app.say("far-agui", "t", f"AG-UI {text}")
        await app.say("far-a2a", "t", f"A2A {text}")
    for number in range(8):
        await app.say("brief", "t", f"Chapter {number}. " + "word " * 40)
    await app.say("brief", "t", "End")
    [asked] = (await app.say("desk", "regenerated", "pay 7")).interrupts
    await desk.run(thread="regenerated", resume=[approve(asked)])
    await desk.run((await desk.thread("regenerated"))["messages"][0] | {"content": "Never mind"}, thread="regenerated")


async def approvals(app):
    """Each agent has a thread whose approval is open, and one in which it was answered."""
    seen = {}
    for agent in GATED:
        await app.say(agent, "open", "pay 1", runId="asks")
        [asked] = (await app.say(agent, "answered", "pay 2", runId="asks")).interrupts
        answered = await app.agui(agent).run(thread="answered", runId="answers", resume=[approve(asked)])
        session = Session()
        await app.agents[agent].run("pay 3", session=session)
        seen[agent] = {"resume": [approve(asked)], "text": answered.text, "session": session.to_json()}
    for agent in ("desk", "pair"):
        first, _ = (await app.say(agent, "half", "both")).interrupts
        await app.agui(agent).run(thread="half", resume=[approve(first)])
    for agent in ("desk", "boss", "order"):
        await app.say(agent, "talked", "pay 6")
        await app.say(agent, "talked", "pay 60")
    await app.say("gift", "open", "Flowers")
    [asked] = (await app.say("gift", "answered", "Flowers")).interrupts
    await app.agui("gift").run(thread="answered", resume=[approve(asked) | {"payload": 4}])
    return seen


async def responses(app):
    seen = {"first": await app.respond("One", instructions="Be brief.", metadata={"a": "b"})}
    seen["second"] = await app.respond("Two", seen["first"])
    seen["sibling"] = await app.respond("Other", seen["first"])
    for parent, child in (("kept", "also kept"), ("parent", "child")):
        seen[parent] = await app.respond(parent)
        seen[child] = await app.respond(child, seen[parent])
        asked = await app.respond("pay 666", seen[child])
        seen["deleted"] = await app.respond(yes_to(asked), asked)
        for response in (seen["deleted"], asked):
            (await app.http.delete(f"/v1/responses/{response['id']}")).raise_for_status()
    seen["plain parent"] = await app.respond("plain parent")
    seen["plain child"] = await app.respond("plain child", seen["plain parent"])
    seen["paused"] = await app.respond("pay 1")
    seen["asked"] = await app.respond("pay 2")
    seen["answered"] = await app.respond(yes_to(seen["asked"]), seen["asked"])
    seen["calling"] = await app.respond("use pick", tools=[{"type": "function", **PICK}])
    return seen


async def tasks(app):
    seen = {"first": await app.send("m1", {"text": "One"}, contextId="chat")}
    seen["second"] = await app.send("m2", {"text": "Two"}, contextId="chat")
    seen["paused"] = await app.send("m3", {"text": "pay 1"})
    seen["asked"] = await app.send("m4", {"text": "pay 2"})
    await app.send("m5", asked_in(seen["asked"]), taskId=seen["asked"]["id"])
    seen["cancelled"] = await app.send("m6", {"text": "pay 3"})
    await app.rpc("CancelTask", id=seen["cancelled"]["id"])
    seen["elsewhere"] = await app.send("m7", {"text": "pay 4"}, contextId="elsewhere")
    [asked] = (await app.agui("desk").thread("elsewhere"))["interrupts"]
    await app.agui("desk").run(thread="elsewhere", resume=[approve(asked)])
    return {name: await app.rpc("GetTask", id=task["id"]) for name, task in seen.items()}


async def reads(app):
    """What each listing and each thread in it gives, by path."""
    seen = {}
    for agent in app.agents:
        path = f"/agui/{agent}/threads"
        seen[path] = await app.get(f"{path}?limit=200")
        for thread in seen[path]["threads"]:
            seen[f"{path}/{thread['id']}"] = await app.get(f"{path}/{thread['id']}")
    return seen


async def main(store, queue, port):
    app = App(int(port))
    async with app.serving(store):
        await conversations(app)
        seen = {"approvals": await approvals(app), "responses": await responses(app), "tasks": await tasks(app)}
        [waiting] = (await app.say("queued", "resumed", "pay 8")).interrupts
        await app.agui("queued").run(user("u", "Once"), thread="again")
        seen["reads"] = await reads(app)
        session = Session()
        await app.agents["notes"].run("a", session=session)
        seen["session"] = session.to_json()
    async with app.serving(store, queue):
        queued = app.agui("queued")
        async with queued.open(user("u", "Later"), thread="new", runId="waits") as events:
            await anext(events)
        async with queued.open(thread="resumed", runId="waits", resume=[approve(waiting)]) as events:
            await anext(events)
        async with queued.open(user("u", "Once"), thread="again") as events:
            await anext(events)
        seen["crashed"], app.hangs, runs = {}, True, []
        for agent in ("desk", "boss", "outer", "order", "coder"):
            [asked] = (await app.say(agent, "crashed", "pay 9")).interrupts
            resume = seen["crashed"][agent] = [approve(asked)]
            runs.append(asyncio.create_task(app.agui(agent).run(thread="crashed", runId="dies", resume=resume)))
        await until(lambda: app.ran.count(9) == len(runs))
        runs.append(asyncio.create_task(app.agui("ship").run(user("u", "Ship it"), thread="crashed")))
        await until(lambda: "pack" in app.ran)
        await app.get("/agui/ship/threads/crashed")  # the store works in order, so the first step is saved by now
        print(json.dumps(seen), flush=True)
        os._exit(0)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
