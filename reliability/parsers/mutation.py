"""Changes that keep an input nearly valid, and so get past the first check of its syntax."""

import json

ODD_TEXTS = [
    "", " ", ".", "..", "../x", "/", "\0", "\ud800", "é", "²", "\x1b[2J", "\n", "%s{0}", "\\",
    "n" * 300, "(" * 300, "-" * 3000 + "1", "9" * 5000, "9 * " * 400 + "9", "max()", "1 + ", "2.x",
]  # fmt: skip
ODD_VALUES = [
    None, True, 0, 1, -1, 2, 255, 2**31, 2**63, -(2**63), 10**400, 0.5, float("nan"), float("inf"),
    [], {}, [[]], [None], [0], [""], {"": None}, *ODD_TEXTS,
]  # fmt: skip


def changed_json(content, random):
    try:
        root = [json.loads(content)]
    except (ValueError, RecursionError):
        return content
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        places = list(_places(root))
        if places:
            _change(places, random)
    return json.dumps(root[0] if root else None).encode()


def _places(root):
    waiting = [root]
    while waiting:
        holder = waiting.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            yield holder, key
            if isinstance(holder[key], dict | list):
                waiting.append(holder[key])


def _change(places, random):
    (holder, key), (other, other_key) = random.choices(places, k=2)
    value, choice = holder[key], random.randrange(7)
    if choice == 0:
        del holder[key]
    elif choice == 1 and isinstance(holder, dict):
        holder[random.choice([str(other_key), *ODD_TEXTS])] = holder.pop(key)
    elif choice == 1:
        holder.append(value)
    elif choice in (2, 3) and type(value) is int:
        holder[key] = random.choice([value + 1, value - 1, -value, 0, value << 10, value << 40])
    elif choice in (2, 3) and isinstance(value, str):
        holder[key] = random.choice(["", value]) + random.choice(ODD_TEXTS)
    else:
        new = other[other_key] if choice == 4 else random.choice(ODD_VALUES)
        holder[key] = json.loads(json.dumps(new))


def changed_text(content, random, words):
    """Put one of the language's `words`, or a part of the text itself, in the place of a part."""
    for _ in range(random.choice([1, 1, 2, 4])):
        start, other = (random.randint(0, len(content)) for _ in range(2))
        end = start + random.choice([0, 0, 1, 3, 10])
        word = random.choice(random.choice([words, words, words, ODD_TEXTS]))
        new = random.choice([word.encode(errors="surrogatepass")] * 3 + [content[other:][:12], b""])
        content = content[:start] + new * random.choice([1] * 30 + [2, 1000]) + content[end:]
    return content
