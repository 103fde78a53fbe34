"""Made-up passages, of which one answers QUESTION."""

QUESTION, ANSWER = "How deep is the well at Marlow Abbey?", "The well in its cloister is 47 metres deep."
_FACTS = {
    "Tarn Mill": "It was built by Ida Crane to grind barley.",
    "Osk Bridge": "Its five arches carry the coast road.",
    "Fenby Quarry": "Blue slate was cut there for roofs.",
    "Marlow Abbey": ANSWER,
    "Dunn Harbour": "Herring boats shelter behind its long wall.",
    "Pell Orchard": "Pears ripen there late in the autumn.",
    "Garth Tower": "A beacon was lit on it in times of war.",
    "Wren Market": "Wool and cheese are sold there on Fridays.",
    "Hollin Forest": "Red deer graze among its ancient oaks.",
    "Ketter Canal": "Nine locks lift barges over the ridge.",
    "Sable Foundry": "Church bells were cast there in bronze.",
    "Ivel Theatre": "Travelling players open each season with a comedy.",
}
_FILLER = (
    "It lies in the north of the county, and is marked on the oldest surviving map of the district. Visitors come "
    "in the summer, when the lanes are dry, and a small society of volunteers looks after it for the rest of the year."
)
PASSAGES = [f"{name} is a landmark of the region. {_FILLER} {fact}" for name, fact in _FACTS.items()]


def numbered(passages):
    return "\n\n".join(f"[{number}] {passage}" for number, passage in enumerate(passages, 1))


def chat(*turns, system=None):
    """The user and the assistant in turn."""
    opening = [{"role": "system", "content": system}] if system else []
    return opening + [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def asking(question=QUESTION):
    return chat(f"{numbered(PASSAGES[:6])}\n\n{question}")
