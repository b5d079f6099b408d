"""A LangGraph graph with parallel nodes, a subgraph, and two interrupts in one node."""

import sys

import ax.langgraph
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from waiting import effect


def node(name):
    return lambda state: {"messages": [AIMessage(effect(name))]}


def ask(state):
    answers = [interrupt("Publish?"), interrupt({"really": True})]
    return {"messages": [AIMessage(effect("-".join(map(str, answers))))]}


inner = StateGraph(MessagesState).add_sequence([("draft", node("draft")), ("ask", ask)]).set_entry_point("draft")
builder = StateGraph(MessagesState)
for name in ("plan", "left", "right"):
    builder.add_node(name, node(name))
builder.add_node("inner", inner.compile())
builder.add_edge(START, "plan").add_edge("plan", "left").add_edge("plan", "right").add_edge(["left", "right"], "inner")
graph = builder.compile()

if __name__ == "__main__":
    ax.langgraph.serve(graph, port=int(sys.argv[1]))
