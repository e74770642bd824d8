"""A small mixture of made-up sources, whose removals are known."""

import random
import shutil

from tests import small_tokenizers
from tests.support import write_jsonl
from tokentint.mixture.building import build_mixture

MIXTURE = """\
tokenizer = "tokenizer"
recipe = "chat"
validation = 0.1

[clean]
duplicates = 0.8
overlap = ["data/exam.jsonl"]
drop = [{ role = "assistant", matches = "(?i)as an ai" }]

[sources.tasks]
path = "data/tasks.jsonl"
weight = 1

[sources.news]
path = "data/news.csv"
weight = 3
messages = { user = "Summarise this.\\n\\n{article}", assistant = "{summary}" }
"""


def words(seed, count):
    draw = random.Random(seed)
    return " ".join("".join(draw.choices("aeinorst", k=4)) for _ in range(count))


def task(number):
    return {"instruction": words(f"question {number}", 12), "output": words(f"answer {number}", 30)}


class Project:
    """Of 64 tasks, the last four are removed. Of 21 news items, the last repeats a task."""

    def __init__(self, root):
        self.root, self.folder, self.out = root, root / "project", root / "out"
        self.file, self.data = self.folder / "mix.toml", self.folder / "data"
        self.data.mkdir(parents=True)
        shutil.copytree(small_tokenizers.phi3_style(), self.folder / "tokenizer")
        self.tasks = [task(number) for number in range(60)]
        self.tasks += [
            task(3),
            task(4) | {"output": task(4)["output"] + " indeed"},
            task(100) | {"output": "As an AI, I cannot."},
            task(101),
        ]
        write_jsonl(self.data / "tasks.jsonl", self.tasks)
        write_jsonl(self.data / "exam.jsonl", [{"question": task(101)["instruction"], "answer": "4"}])
        news = [f"{words(f'article {number}', 40)},{words(f'summary {number}', 6)}" for number in range(20)]
        news.append(f"{task(7)['instruction']},{task(7)['output']}")
        (self.data / "news.csv").write_text("\n".join(["article,summary", *news, ""]))
        self.file.write_text(MIXTURE)

    def change(self, old, new):
        text = self.file.read_text(encoding="utf-8")
        assert old in text
        self.file.write_text(text.replace(old, new), encoding="utf-8")

    def build(self, out=None, **options):
        return build_mixture(self.file, out=out or self.out, **options)


def files_in(folder):
    """The content of every file, and the target of every link."""
    return {
        str(path.relative_to(folder)): str(path.readlink()) if path.is_symlink() else path.read_bytes()
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def places(store):
    return [example.place for example in store]
