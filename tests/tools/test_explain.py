import json
import re
from html.parser import HTMLParser

from tests.commands import command
from tests.schedules import observe

PROMPT = '</span><script>alert("&amp;")</script>\n  {{ 7 * 7 }} Rifé 模型 <!-- and plain words to prune'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.tokens, self.part, self.in_token = [], [], None, False
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.part = dict(attributes).get("id", self.part)
        self.in_token = (self.part, tag) == ("prompt", "span")
        if self.in_token:
            self.tokens.append([int(dict(attributes)["class"][1:]), ""])

    def handle_endtag(self, tag):
        self.in_token = False

    def handle_data(self, data):
        if self.in_token:
            self.tokens[-1][1] += data


def test_the_page_shows_the_prompt_as_text_with_its_depths_and_revivals(llm, bundle, tmp_path):
    path = tmp_path / "out.html"
    for _ in range(2):  # The second replaces the first.
        options = "--policy", "paper", "--max-new-tokens", "5", "--explain", path
        assert command("lazyllm-run", bundle, "--prompt", PROMPT, *options)[0] == 0
    text = path.read_text()
    page, (completion, computed, _) = Page(text), observe(llm, PROMPT, 5, "paper")
    length = completion.stats.prompt_tokens
    assert "".join(piece for _, piece in page.tokens) == "<s>" + PROMPT
    assert [depth for depth, _ in page.tokens] == [
        sum(token in rows for rows in computed[0]) for token in range(length)
    ]
    assert (page.tags.count("script"), page.tags.count("button")) == (1, 5)
    assert not re.search(r"src=|href=|url\(", text)
    steps = json.loads(re.search("const steps = (.*);", text)[1])
    revived = [sorted({token for rows in step for token in rows if token < length}) for step in computed[1:]]
    assert [step["tokens"] for step in steps] == [[], *revived]
    assert any(revived)


def test_another_file_is_not_replaced(bundle, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    status, printed, error = command("lazyllm-run", bundle, "--prompt", "a", "--explain", tmp_path / "index.html")
    assert (status, printed, (tmp_path / "index.html").read_text()) == (1, "", "mine")
    assert "--explain" in error
