import pytest
from tokenizers import processors

from tests.tiny import CHAT_TEMPLATE, make_tokenizer
from verl_like.errors import DataError

NUMBERED = [{"prompt": f"q{i}", "answer": str(i)} for i in range(50)]
# The tiny chat template adds three tokens to a prompt's characters.
UNEVEN = [{"prompt": text} for text in ("abc", "abcdefg", "a", "abcdefghi")]


def test_tokens_are_the_chat_template_with_one_bos(load, write):
    tokenizer = make_tokenizer("<system>" + CHAT_TEMPLATE)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<system> $A", None, [("<system>", 2)])
    [prompt] = load(write("a.jsonl", [{"prompt": "Hi"}]), tokenizer=tokenizer)
    assert tokenizer.convert_ids_to_tokens(prompt.token_ids) == ["<system>", "<user>", "H", "i", "<end>", "<assistant>"]


def test_chat_template_gets_its_arguments_and_no_null_keys(load, write):
    tokenizer = make_tokenizer("{{ mood }}{% for message in messages %}{{ message | length }}{% endfor %}")
    messages = [{"role": "system", "content": "s", "name": "n"}, {"role": "user", "content": "q"}]
    file = write("a.parquet", [{"prompt": messages}])
    assert load(file, tokenizer=tokenizer, apply_chat_template_kwargs={"mood": "calm"})[0].text == "calm32"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template.*instruct model.*model.custom_chat_template"),
        ("{{ raise_exception('No q') if 'q3' in messages[0].content else 'ok' }}", "line 4: .* failed: No q"),
        ("{{ nothing }}", "gave no text"),
    ],
)
def test_chat_template_faults(load, write, template, message):
    with pytest.raises(DataError, match=message):
        load(write("a.jsonl", NUMBERED), tokenizer=make_tokenizer(template))


def test_an_overlong_prompt_is_refused_with_the_fixes(load, write):
    message = r"a.jsonl line 2: .*10 tokens.*2 of 4.*max_prompt_length=12.*filter_overlong_prompts.*truncation"
    with pytest.raises(DataError, match=message):
        load(write("a.jsonl", UNEVEN), max_prompt_length=6)


def test_overlong_prompts_can_be_dropped(load, write):
    prompts = load(write("a.jsonl", UNEVEN), max_prompt_length=6, filter_overlong_prompts=True, truncation="left")
    assert [(p.origin, len(p.token_ids)) for p in prompts] == [("a.jsonl line 1", 6), ("a.jsonl line 3", 4)]
    assert (prompts.longest, prompts.num_dropped, prompts.num_truncated) == (6, 2, 0)
    with pytest.raises(DataError, match=r"dropped all 4 rows.*shortest prompt has 4 tokens"):
        load("a.jsonl", max_prompt_length=3, filter_overlong_prompts=True)


@pytest.mark.parametrize(
    ("side", "text"),
    [("left", "cdefg<end><assistant>"), ("right", "<user>abcdef"), ("middle", "<user>abfg<end><assistant>")],
)
def test_overlong_prompts_can_be_cut(load, write, side, text):
    prompts = load(write("a.jsonl", UNEVEN), max_prompt_length=7, truncation=side)
    assert (prompts[1].text, list(prompts[1].token_ids)) == (text, make_tokenizer().encode(text))
    assert (prompts.longest, prompts.num_dropped, prompts.num_truncated) == (7, 0, 2)


def test_max_samples(load, write):
    def sample(**settings):
        prompts = load(write("a.jsonl", NUMBERED), **settings)
        assert all(p.text == f"<user>q{p.truth}<end><assistant>" for p in prompts)
        return [int(p.truth) for p in prompts]

    assert sample(max_samples=5, shuffle=False) == [0, 1, 2, 3, 4]
    assert sample(max_samples=5, seed=1) == sample(max_samples=5, seed=1) != sample(max_samples=5, seed=2)
    assert len(set(sample(max_samples=49))) == 49
    assert sample(max_samples=99) == list(range(50))


def test_only_distinct_sampled_prompts_are_rendered(load, write):
    rendered = []
    tokenizer = make_tokenizer()
    render = tokenizer.apply_chat_template
    tokenizer.apply_chat_template = lambda chats, **options: rendered.extend(chats) or render(chats, **options)
    rows = [{"prompt": f"q{i % 600 if i < 2500 else i}", "answer": str(i)} for i in range(3000)]
    prompts = load(write("a.parquet", rows), tokenizer=tokenizer, max_samples=2500, shuffle=False)
    assert len(rendered) == 600
    assert [(p.text, p.truth, p.origin) for p in prompts] == [
        (f"<user>q{i % 600}<end><assistant>", str(i), f"a.parquet row {i + 1}") for i in range(2500)
    ]


def test_a_fault_in_a_later_batch_names_its_first_row(load, write):
    rows = [{"prompt": f"q{i // 2}"} for i in range(12_000)]
    tokenizer = make_tokenizer("{{ raise_exception('No') if messages[0].content == 'q5990' else 'ok' }}")
    with pytest.raises(DataError, match=r"^a.jsonl line 11981: the chat template failed"):
        load(write("a.jsonl", rows), tokenizer=tokenizer)


def test_a_huge_prompt_is_refused_before_it_is_tokenised(load, write):
    with pytest.raises(DataError, match=r"^a.parquet row 2: the prompt is over the limit of 4 MiB"):
        load(write("a.parquet", [{"prompt": "q"}, {"prompt": "q" * 2**22}]), filter_overlong_prompts=True)


def test_fingerprint_follows_content_and_not_files(load, write):
    rows = [{"prompt": "a", "answer": "1", "data_source": "s"}, {"prompt": "b", "answer": "2", "data_source": "s"}]
    fingerprint = load(write("a.jsonl", rows)).fingerprint
    assert load(write("b.parquet", rows[:1]), write("c.json", rows[1:])).fingerprint == fingerprint

    edits = [rows[::-1], rows[:1], *([rows[0], rows[1] | {column: "x"}] for column in rows[1])]
    others = [load("a.jsonl", system_prompt="s"), *(load(write("a.jsonl", edit)) for edit in edits)]
    assert fingerprint not in {prompts.fingerprint for prompts in others}


def test_fingerprint_is_the_same_in_every_process(load):
    """Checkpoints record it, so a change here stops runs from resuming."""
    assert load("generated:addition@test").fingerprint == "0c9a1c4ba1f208f4e2a3bc0ffd3ddb05"
