"""What wording says about a sentence's job. Most cues are English, so one that is missed should only cost speed."""

import re

from lazyllm_runtime.planning.spans import Span

_LONGEST_INTRODUCTION = 160


def _words(text: str) -> str:
    return f"(?:{'|'.join(text.split())})"


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


_LEAD = r"[\W\d_]{0,8}(?:(?:now|then|so|also|and|but|first|next|finally|please),?\s){0,2}"
_CONDITION = r"(?:(?:if|when|where|unless|using|based|given|according|before|after)\b[^,]{1,150},\s)?"
_ASKING = _words("questions? query q task ask(?:s|ed)? frage pregunta pergunta domanda вопрос 问题 質問 질문")
_LABEL = _pattern(rf"[\W_]{{0,6}}(?:[\w']{{1,12}}[ _]){{0,4}}{_ASKING}(?: is)?[\"'*]{{0,2}}\s?[:>=\uff1a]")
_HEADING = _pattern(rf"[\W_]{{0,6}}(?:\w{{1,12}}[ _])?{_ASKING}[\W_]{{0,6}}")
_ASKS = _pattern(
    r"[?\uff1f\u061f][\W_]{0,4}(?:</\w{1,20}>)?$"
    rf"|^{_LEAD}(?:(?:who|whom|whose|what|when|where|which|why|how)\b(?!.*[.!,:]$)"
    r"|(?:[^,]{1,60},\s)?(?:please\s)?(?:tell\sme|find|look\sup|identify|name(?=\s(?:the|a|an|one)\b)|remind\sme)\b"
    r"|I(?:'d| would)? (?:like|want|need) to know\b|I wonder\b)"
)
_ORDER_VERBS = _words(
    r"""please answer reply respond use keep be do\snot don't never always only avoid give write say state cite quote
    include omit leave make ensure follow read consider refer rely base act speak format return output provide
    start begin end stay stick ignore treat think limit mention put copy refuse ask go remember note assume you"""
)
_ORDER = _pattern(rf"^{_LEAD}{_CONDITION}{_ORDER_VERBS}\b(?!\s(?:is|was|of)\b)|\b(?:must|should|shall|may\snot)\b")
_SETS_A_RULE = _pattern(
    rf"{_LEAD}(?:(?:important|rules?|reminder|instructions?)\W{{0,2}}:|{_CONDITION}"
    r"(?:always|never|answer|reply|respond|cite|you\sare\s(?:an?|the)|your\s(?:task|job|role|goal)|keep\sit|be)\s)"
)
_MATERIAL = _pattern(
    r"\b(?:[ck]ontex|do[ck]ument|pas+a[gj]e|extra[ci]t|excerpt|snippet|sources?\b|notes\b|articles|results|pages"
    r"|knowledge|information|reference|texts?\b|chunks|faq|quellen|fuentes|контекст|документ)|文档|资料|上下文|文書|문서"
)
_OF_THE_TASK = _pattern(
    r"\b(?:answers?|repl(?:y|ies)|responses?|assistant|context|passages|extracts|the\s(?:agent|user|customer)\b)"
)
_POINTS = _pattern(r"\b(?:above|below|following|here|these)\b.{0,60}[.:]$|^[\W_]*+\w++(?: \w++){0,3}[\W_]*[:>]$")
_POINTS_TO_MATERIAL = _pattern(
    r"\b(?:following|below|these|this|here|retrieved|suivant|ci-dessous|folgend|siguiente|seguinte|seguent|ниже)|以下"
    r"|\b(?:us(?:e|ing)|from|by|on|to)\s(?:only\s)?the\s(?:\w+\s)?(?:context|documents|passages|extracts|sources|notes)"
)
_NAMES_RULES = _pattern(r"rule|instruction|guideline|constraint|example|tool|function|message|turn|step|persona")
_WHOLE_TEXT_ORDER = _pattern(
    rf"(?:^{_LEAD}|\b(?:you|to|and|please)\s)(?:\w+ly\s)?"
    r"(?:summari[sz]e|sum\sup|recap|outline|translate|rewrite|rephrase|paraphrase|proofread|classify|categori[sz]e"
    r"|(?:rank|sort|count|order|compare|enumerate)\s(?:the|these|them|all|every|each|how)"
    r"|(?:fix|correct|check|improve|edit)\s(?:\w+\s){0,2}(?:grammar|spelling|typos|wording|style|text))\b"
    r"(?!\s(?:your|the)\s(?:answer|repl|response))"
)
_WHOLE_TEXT = _pattern(
    r"\b(?:(?:summary|overview|recap|gist|outline|translation)(?:\sof\b|\W*$)|tl;?dr|altogether|in\s(?:total|common)\b"
    r"|(?:main|key|central|common|recurring|overall)\s(?:point|idea|theme|topic|takeaway|finding|argument|sentiment)"
    r"|(?:list|name|find|extract|give|show)(?:\sme)?\s(?:all|every|each)\b"
    r"|(?:all|each|every|any|none|which|many)\s(?:of\s)?(?:the\s|these\s|those\s)?"
    r"(?:passage|document|text|article|paragraph|source|result|review|entr(?:y|ie)|record|item|note|section)s?\b"
    r"|(?:which|many|all|each|any|none)\sof\s(?:these|those|them|the\sabove)\b|(?:not|never)\smentioned"
    r"|zusammenfass|fasse\s|résume|resum[ei]\s|riassum|übersetz|tradu[iczs]+[ea]?\s|перевед)|总结|概括|翻译|要約|요약"
)
_COMPARISON = _pattern(
    r"\b(?:most|least|best|worst|fewest|top|m(?:ax|in)imum|\w{3,}(?<!qu|gg|nv|rv|rr|ig|if|on|od|nt|ot|mp)est"
    r"(?<!interest)(?<!forest)(?<!west)|cheaper|dearer|(?:l[ea]s?|el)\s(?:plus|moins|más|menos)|am\s\w+sten)\b"
    r"|(?:more|less|fewer|\w+er)\sthan|(?:above|below|under|over)\s\W?\d+|最"
)
_RELATION = _pattern(
    r"\b(?:than|above|below|over|under|exceed\w*|beats?|more|less|fewer|(?:high|low|old|young|lat|earli)er|average|mean"
    r"|median|total|sum|rank\w*|others?|same|similar|like|equal\w*|match\w*|shares?|close\w*|near\w*|as\s\w+\sas"
    r"|before|after|between|since|next|previous|follow\w*|preced\w*|except|besides|not|else|also|why|cause[sd]?"
    r"|happened|through|until|compar\w+|any(?:one|body)|every\w*|all)\b|[<>]|\d\s(?:to|-|\u2013)\s\S{0,20}\d|\d\.\.\S{0,20}\d"
)
_CARRIES_ON = re.compile(
    r"(?:[-*\u2022]|\d{1,2}[.)]|\(?[a-z]\))\s|\W{0,2}(?:[Cc]orrection|[Uu]pdate|Edit|Note|Exception|However|But|Also"
    r"|Then|Finally|Otherwise|Instead|Step)\b"
)
_REFERS_BACK = _pattern(r"\b(?:it|its|they|them|their|he|him|his|she|her|that|this|those|these)\b|^(?:and|what about) ")
_OWN_WORDS = _pattern(
    r"\b(?:(?:I|my|ich|meine?|je|mon|yo|я|мой)\b|antwort|niemals|r[ée]ponse|réponds|jamais|respuesta|respond[ea]\b"
    r"|nunca|rispost|resposta|отве[тч]|никогда)|我|回答|不要"
)
_ADDRESSES = _pattern(r"\byour?\b|\bnot (?:to|allowed|permitted)\b")
_ENGLISH = _pattern(r"\b(?:the|of|and|to|is|was|are|for|with|that|by|on|from|it|at|as)\b")


def asks(sentence: Span) -> bool:
    return bool(_ASKS.search(sentence.text) or question_label(sentence.text))


def question_label(text: str) -> str:
    """Such as "Question:" or "<query>", if the text starts with one."""
    found = _LABEL.match(text) or _HEADING.fullmatch(text)
    return found[0] if found else ""


def orders(sentence: Span) -> bool:
    """Whoever is meant: a help page tells its reader what to do, too."""
    return bool(_ORDER.search(sentence.text))


def instructs(text: Span, least_share: float = 1 / 3) -> bool:
    """Whether much of it tells the model how to answer."""
    own = (each for each in text.sentences() if _SETS_A_RULE.match(each.text) or _orders_about_the_task(each))
    return sum(map(len, own)) > least_share * len(text)


def may_state_a_rule(text: Span) -> bool:
    """Any text that is not English may."""
    is_english = len(_ENGLISH.findall(text.text)) >= max(1, text.text.count(" ") / 16)
    return not is_english or bool(_ADDRESSES.search(text.text)) or any(map(orders, text.sentences()))


def introduces(sentence: Span) -> bool:
    """Such as "Here are the results." or "Passages:"."""
    return len(sentence) < _LONGEST_INTRODUCTION and bool(_POINTS.search(sentence.text))


def names_material(text: str) -> bool:
    """Such as "Context" or "## Sources"."""
    return bool(_MATERIAL.search(text))


def points_to_material(sentence: str) -> bool:
    """Such as "Use this context" or "Go by the extracts"."""
    return bool(_POINTS_TO_MATERIAL.search(sentence))


def names_instructions(name: str) -> bool:
    """Of an XML tag, a JSON key or a heading."""
    return bool(_NAMES_RULES.match(name.strip("#*<_ ").rpartition("_")[2]))


def orders_work_on_the_whole(sentence: str) -> bool:
    return bool(_WHOLE_TEXT_ORDER.search(sentence))


def needs_whole_text(sentence: str) -> bool:
    return orders_work_on_the_whole(sentence) or bool(_WHOLE_TEXT.search(sentence))


def comparisons(question: str) -> set[str]:
    return set(_COMPARISON.findall(question.casefold()))


def relates_records(question: str) -> bool:
    return bool(_RELATION.search(question) or comparisons(question))


def is_the_writers_own(text: str) -> bool:
    """An account in the first person, or in some other languages, rules for the answer."""
    return len(_OWN_WORDS.findall(text)) > max(1, len(text) / 200)


def refers_back(question: str) -> bool:
    return bool(_REFERS_BACK.search(question))


def carries_on(paragraph: Span) -> bool:
    """Whether it makes sense only after the one before, as an item of a list or a correction does."""
    return bool(_CARRIES_ON.match(paragraph.text))


def _orders_about_the_task(sentence: Span) -> bool:
    return orders(sentence) and bool(_OF_THE_TASK.search(sentence.text))
