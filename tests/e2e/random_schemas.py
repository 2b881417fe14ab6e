"""Small schemas that mix all keywords at random. They share few names and constants, so that their parts meet."""

NAMES = ["a", "b", "c", "ab"]
CONSTANTS = [None, True, False, 0, 1, 2, -1, 1.5, "", "a", "b", "ab", [], [1], {}, {"a": 1}]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b", "^[abc]+$", "^(?!a)[a-c0-2]{1,3}$", "^(?=.*b).{2,4}$", "^(?:(?!ab)[abc])*$", "^[a-c]+(?<!c)$"]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]


def random_schema(random, depth=3, kind=None):
    """`kind` keeps the schemas that apply to one value mostly about the same type."""
    if random.random() < 0.04:
        return random.random() < 0.7
    kind = kind or random.choice(TYPES[2:] + ["object", "array"] if depth else TYPES[:5])

    def inner():
        return random_schema(random, depth - 1)

    def same():
        return random_schema(random, depth - 1, kind)

    def names():
        return random.sample(NAMES, random.randint(1, 2))

    def count(keyword, most=3):
        return {keyword: random.randint(0, most)}

    numbers = [
        lambda: {random.choice(BOUNDS): random.choice([-2, -0.5, 0, 0.5, 1, 3])},
        lambda: {"minimum": -4, "maximum": 9},
        lambda: {"multipleOf": random.choice([0.5, 2, 3])},
    ]
    keywords = {
        "integer": numbers,
        "number": numbers,
        "string": [
            lambda: count("minLength"),
            lambda: count("maxLength"),
            lambda: {"pattern": random.choice(PATTERNS)},
        ],
        "array": [lambda: count("minItems", 2), lambda: count("maxItems"), lambda: {"uniqueItems": True}],
        "object": [
            lambda: {"required": names()},
            lambda: count(random.choice(["minProperties", "maxProperties"]), 2),
            lambda: {"dependentRequired": {random.choice(NAMES): names()}},
            lambda: {"additionalProperties": False},
        ],
    }.get(kind, [])
    if kind not in ("array", "object") or random.random() < 0.3:
        keywords += [lambda: {"enum": random.sample(CONSTANTS, 8)}]
    if depth and kind == "array":
        keywords += [
            lambda: {random.choice(["items", "items", "contains", "unevaluatedItems"]): inner()},
            lambda: {"prefixItems": [inner(), inner()]},
            lambda: {"contains": inner(), **count(random.choice(["minContains", "maxContains"]), 2)},
        ] * 2
    if depth and kind == "object":
        keywords += [lambda: {"properties": {name: inner() for name in names()}}] * 4 + [
            lambda: {"properties": {"c": {"$ref": "#"}}},
            lambda: {random.choice(["additionalProperties", "unevaluatedProperties"]): inner()},
            lambda: {"unevaluatedProperties": False},
            lambda: {"patternProperties": {pattern: inner() for pattern in random.sample(PATTERNS, 2)}},
            lambda: {"propertyNames": random_schema(random, depth - 1, "string")},
            lambda: {"dependentSchemas": {random.choice(NAMES): same()}},
        ]
    schema = {"type": kind} if random.random() < 0.7 else {}
    for keyword in random.sample(keywords, min(len(keywords), random.randint(1, 3))) if keywords else []:
        schema |= keyword()
    logic = [
        lambda: {random.choice(["allOf", "anyOf", "oneOf", "oneOf"]): [same(), same()]},
        lambda: {"oneOf": [same(), same(), same()]},
        lambda: {"not": same()},
        lambda: {"if": same(), "then": same(), "else": same()},
    ]
    return schema | random.choice(logic)() if depth and random.random() < 0.55 else schema
