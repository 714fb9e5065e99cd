"""Looks through nodes and the graphs nested in them."""


def bodies(node):
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def scopes(graph):
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from scopes(body)


def all_nodes(graph):
    return [node for scope in scopes(graph) for node in scope.node]


def reads(nodes):
    """The names that the nodes and their bodies take from outside, in order."""
    found, made = {}, {""}
    for node in nodes:
        found.update(dict.fromkeys(name for name in node.input if name not in made))
        for body in bodies(node):
            own = {each.name for each in (*body.input, *body.initializer)}
            found.update(dict.fromkeys(name for name in reads(body.node) if name not in own | made))
        made.update(node.output)
    return list(found)


def rename_reads(node, names):
    node.input[:] = [names.get(name, name) for name in node.input]
    for body in bodies(node):
        for child in body.node:
            rename_reads(child, names)
