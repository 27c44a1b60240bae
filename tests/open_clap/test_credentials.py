import pytest

from open_clap import InputError
from open_clap.io.urls import redacted, require_secrets, without_secrets


@pytest.mark.parametrize(
    "form",
    [
        "https://example.org/{0..9}.tar?token=SECRET",
        "https://example.org/get?token=SECRET&shard={0..9}.tar",
        "https://example.org/0.tar?X-Amz-Date=SECRET&X-Amz-Signature=SECRET",
        "https://example.org/0.tar?sv=2024&se=SECRET&sig=SECRET",
        "https://name:SECRET@example.org/0.tar",
        "pipe:curl -H 'Authorization: Bearer SECRET' https://example.org/0.tar",
        'pipe:curl --header "X-Api-Key: SECRET" https://example.org/0.tar',
        "pipe:wget --header=Authorization:SECRET -O- https://example.org/0.tar",
        "pipe:curl -sLu name:SECRET https://example.org/0.tar",
        "pipe:curl -b 'session=SECRET' https://example.org/0.tar",
        "pipe:curl 'https://example.org/0.tar?a=1&access_token=SECRET' | cat",
        "pipe:HF_TOKEN=SECRET fetch 0.tar",
        "pipe:fetch --token SECRET --password=SECRET 0.tar",
        "pipe:sshpass -p SECRET ssh host cat 0.tar",
    ],
)
def test_a_secret_is_hidden(form):
    assert "SECRET" not in redacted(form) and ".tar" in redacted(form)
    assert redacted(redacted(form)) == redacted(form)


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/train/",
        "hf://datasets/example/set@v1/data/*.parquet",
        "https://example.org/get?shard={0..9}.tar&download=true",
        "pipe:ssh -p 22 name@host cat {0..9}.tar",
        "pipe:curl -H \"Authorization: Bearer $TOKEN\" -H 'Accept: */*' https://example.org/0.tar",
    ],
)
def test_what_holds_no_secret_stays_usable(text):
    assert redacted(text) == text


def test_an_unknown_parameter_is_hidden():
    for one in ("https://example.org/a.tar?part=1", "https://example.org/get?token=1"):
        assert "=1" not in redacted(one)


def test_settings_keep_their_options_and_their_prose():
    given = {"train_data": ["https://a.org/0.tar?k=S::weight=2"], "prompt": ["a bearer of {}"]}
    hidden = ["https://a.org/0.tar?k=REDACTED::weight=2"]
    assert without_secrets(given) == given | {"train_data": hidden}


def test_only_a_hidden_secret_is_asked_for_again():
    require_secrets("https://example.org/REDACTED/0.tar")
    with pytest.raises(InputError, match="give it again"):
        require_secrets("https://example.org/0.tar?token=REDACTED")
