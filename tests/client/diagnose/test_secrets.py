"""What counts as a secret in a text, and what does not."""

import pytest

from trainkeep.diagnose import mask_secrets

HF = "hf_" + "qVxTzLmNbRkWpYdGsHcJfAeUoIiKlMnBvC"
RANDOM = "9fK2xQ7vLm4Zt8RbW1cYp0Hd"


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("the upload with {} failed", HF),
        ("\x1b[31m{}\x1b[0m", HF),
        (r'{{"log": "login\n{}"}}', HF),
        ("https://hub.example/login?next=a%3D{}", HF),
        ("pad_token={}", HF),
        ("authorization: refused for {} again", HF),
        ("HF_TOKEN={}\0PATH=/bin", RANDOM),
        ("\x1b[1mpassword\x1b[0m={}", "hunter2"),
        ("password: {}", "swordfish"),
        ("password: {} was refused", "hunter2"),
        ("secret: password: {}", "hunter2"),
        ("DB_PASSWORD: {}", "correct-horse-battery"),
        ("psql --password {} --host db", "swordfish"),
        ("the token: {} was revoked", RANDOM),
        ("OPENAI_KEY={}", RANDOM),
        ("Authorization: {}", RANDOM),
        ("Authorization: Basic {} was sent", "dXNlcjpwYXNz"),
        ("Cookie: {}", "session=abc123; theme=dark"),
        ("curl -u me:{} https://example.org", RANDOM),
        ("see https://maps.example/api?key={}&zoom=3", RANDOM),
        ("(https://store.example/a?X-Amz-Signature={})", "5d41402abc4b2a76b9719d911017c592"),
        ("POST https://discord.com/api/webhooks/123456/{} failed", RANDOM),
        ("POST https://open.feishu.cn/open-apis/bot/v2/hook/{} failed", RANDOM),
        ("using {} today", "sk-proj-" + RANDOM),
    ],
)
def test_only_the_secret_is_replaced(text, secret):
    masked = mask_secrets(text.format(secret))

    assert masked == text.format("[masked]")
    assert mask_secrets(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "failed on S3 authorization: the bucket policy lost its grant",
        "Authorization: AccessDenied for the role",
        "authorization: basic checks failed",
        "The Authorization: Bearer header was missing.",
        "https://tracker.example/browse?key=OPS-1234",
        "https://tracker.example/search?project=OPS&key=OPS-1234#comment-7",
        "https://wiki.example/page?key=gpu-node-replacement-guide&signature=xid-79",
        "https://api.example/list?page_token=CiAKGjBpNDd2Nmp2Zml2",
        "Root cause was the token: somebody rotated it.",
        "We lost the secret: Kubernetes had evicted it",
        "Missing secret: wandb-api-key",
        "Wrong password: retrying",
        "password: the old one was still cached",
        "password: LDAP was down",
        "HF_TOKEN: not set",
        "credentials: expired",
        "credentials: 403 from the bucket",
        "Get a token: https://huggingface.co/settings/tokens",
        "GOOGLE_APPLICATION_CREDENTIALS=/etc/gcp/key.json",
        "Pass --password to the script",
        "export HF_TOKEN=$(cat ~/.token) API_KEY=$KEY PASSWORD=... SECRET=<yours>",
        "the cookie: nobody had cleared it",
        "bearer authentication-related errors",
        "resumed sk-llama-70b-finetune-run-3 and tk_baseline_second_sweep_v2",
        "The file starts with -----BEGIN PRIVATE KEY----- and we lost the rest of it.",
        "CACHE_KEY=llama-70b-tokenized-v2",
        "password: 已过期",
    ],
)
def test_sentences_and_ordinary_links_are_kept(text):
    assert mask_secrets(text) == text
