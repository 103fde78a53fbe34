"""What English wording says about a sentence's job. A cue that is missed or false should only cost speed."""

import re

from lazyllm_runtime.routing.spans import Span


def _words(text: str) -> str:
    return f"(?:{'|'.join(text.split())})"


_QUESTION_WORDS = _words("who whom whose what when where which why how")
_LOOKUP_VERBS = _words(r"tell\sme find look\sup identify name(?=\s(?:the|a|an|one)\b) remind\sme")
_ORDER_VERBS = _words(
    r"""please answer reply respond use keep be do\snot don't never always only avoid give write say state cite quote
    include omit leave make ensure follow read consider refer rely base act speak format return output provide explain
    start begin end stay stick ignore treat think limit mention put copy list describe choose pick select refuse ask
    remember note assume show add check try address greet sign"""
)
_LEAD = (
    r"[\W\d_]{0,8}(?:(?:important|note|rule|reminder|instructions?)\W{1,4})?"
    r"(?:(?:now|then|so|also|and|but|first|next|finally),?\s)?"
)
_LABEL = re.compile(
    rf"[\W_]{{0,6}}(?:[\w']{{1,12}}[ _]){{0,4}}{_words('questions? query q ask(?:s|ed)?')}(?: is)?[\"*]{{0,2}}\s?[:>=]",
    re.IGNORECASE,
)
_HEADING = re.compile(rf"[\W_]{{0,6}}(?:\w{{1,12}}[ _])?{_words('questions? query')}[\W_]{{0,6}}", re.IGNORECASE)
_QUESTION_MARK = re.compile(r"[?\uff1f][\W_]{0,4}(?:</\w{1,20}>)?$")
_ASKS = re.compile(
    rf"{_LEAD}(?:{_QUESTION_WORDS}\b(?!.*[.!,:]$)|(?:[^,]{{1,60}},\s)?(?:please\s)?{_LOOKUP_VERBS}\b"
    rf"|I(?:'d| would)? (?:like|want|need) to know\b|I wonder\b)",
    re.IGNORECASE,
)
_ORDER = re.compile(
    rf"{_LEAD}(?:(?:if|when|where|unless|using|based|given|according)\b[^,]{{1,150}},\s)?"
    rf"(?:{_ORDER_VERBS}|you|your)\b(?!\s(?:is|was|of|are\snot)\b)",
    re.IGNORECASE,
)
_ADDRESS = re.compile(r"\b(?:your?|[Tt]he assistant|[Aa]nswers|[Rr]eplies|[Rr]esponses)\b")
_OBLIGES = re.compile(r"\b(?:must|should|shall|may not|(?:is|are) not (?:to|allowed|permitted))\b")
_ABOUT_THE_PROMPT = re.compile(
    rf"\b{_words('above below following here these')}\b.{{0,40}}[.:]$|^[\W_]*\w+(?: \w+){{0,3}}[\W_]*[:>]$",
    re.IGNORECASE,
)
_WHOLE_TEXT = re.compile(
    r"\b(?:summar\w+|sum\sup|tl;?dr|recap|overview|outline|gist|translat(?:e|ion)|rewrite|rephrase|paraphrase|proofread"
    r"|(?:fix|correct|check|improve|edit)\s(?:\w+\s){0,2}(?:grammar|spelling|typos|wording|style|text)"
    r"|classify|categori[sz]e|rank|sort|count|enumerate|overall|altogether|in\s(?:total|common|general)"
    r"|(?:main|key|central|common|recurring)\s(?:point|idea|theme|topic|takeaway|finding|argument|message)s?"
    r"|(?:list|name|find|extract|give|show)(?:\sme)?\s(?:all|every|each)"
    r"|(?:all|each|every|any|none|which|many)\s(?:of\s)?(?:the\s|these\s|those\s)?"
    r"(?:passage|document|text|article|paragraph|source|result|review|entr(?:y|ie)|record|item|note|section)s?"
    r"|(?:which|many|all|each|any|none)\sof\s(?:these|those|them|the\sabove)|(?:not|never)\smentioned)\b",
    re.IGNORECASE,
)
_BEYOND_A_LOOK_UP = re.compile(
    r"\b(?:than|most|least|\w{3,}est|best|average|mean|total|sum|other|others|same|before|after|between|since|next"
    r"|previous|except|not|else|also|why|cause[sd]?|happened|through|until)\b|\d\s(?:to|-|\u2013)\s\S{0,20}\d|\d\.\.\S*\d",
    re.IGNORECASE,
)
_REFERS_BACK = re.compile(
    r"\b(?:it|its|they|them|their|he|him|his|she|her|that|this|those|these|one|ones|else|more|other|also|too|again)\b"
    r"|^\W*(?:and|but|so|what about|how about)\b",
    re.IGNORECASE,
)
_CARRIES_ON = re.compile(
    r"(?:[-*\u2022]|\d{1,2}[.)]|\(?[a-z]\))\s|\W{0,2}(?:[Cc]orrection|[Uu]pdate|Edit|Note|Exception|However|But|Also|Then"
    r"|Finally|Otherwise|Instead|This|That|These|Those|It|Its|He|She|They|Step)\b"
)
_ENGLISH = re.compile(r"\b(?:the|of|and|to|is|was|are|for|with|that|by|on|from|it|at|as)\b", re.IGNORECASE)


def asks(sentence: Span) -> bool:
    text = sentence.text
    return bool(_QUESTION_MARK.search(text) or _ASKS.match(text) or question_label(text) or _HEADING.fullmatch(text))


def question_label(text: str) -> str:
    """Such as "Question:" or "<query>", if the text starts with one."""
    found = _LABEL.match(text) or _HEADING.fullmatch(text)
    return found[0] if found else ""


def instructs(sentence: Span) -> bool:
    return bool(_ORDER.match(sentence.text))


def introduces(sentence: Span) -> bool:
    """Such as "Here are the results." or "Passages:"."""
    return len(sentence) < 120 and bool(_ABOUT_THE_PROMPT.search(sentence.text))


def instruction_share(span: Span) -> float:
    """The share of its characters in sentences that give an order, or speak to the reader or of the answer."""
    return sum(len(each) for each in span.sentences() if instructs(each) or _ADDRESS.search(each.text)) / len(span)


def may_state_a_rule(span: Span) -> bool:
    return bool(instruction_share(span) or _OBLIGES.search(span.text))


def needs_whole_text(text: str) -> bool:
    return bool(_WHOLE_TEXT.search(text))


def goes_beyond_a_look_up(question: str) -> bool:
    return bool(_BEYOND_A_LOOK_UP.search(question))


def refers_back(question: str) -> bool:
    return bool(_REFERS_BACK.search(question))


def carries_on(paragraph: Span) -> bool:
    """Whether it makes sense only after the one before, as an item of a list or a correction does."""
    return bool(_CARRIES_ON.match(paragraph.text))


def is_heading(line: Span) -> bool:
    return not (line.text.endswith((".", "!", "\u3002")) or instruction_share(line))


def is_english_prose(text: str) -> bool:
    return len(_ENGLISH.findall(text)) >= max(1, text.count(" ") / 16)
