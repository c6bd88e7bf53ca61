"""Traces of requests, as their makers write them and as people save them."""

import pytest

from npucc.errors import Error
from npucc.tools.studies.serving.traces import read_trace

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    "2024-02-01 23:59:59.2500000,30,4\n2024-02-02 00:00:00.7500000,1200,7\n"
)
SAME = {
    "azure": AZURE.replace("\n", "\r\n"),
    "mooncake": '{"timestamp": 0, "input_length": 30, "output_length": 4, "hash_ids": [0]}\n'
    '{"timestamp": 1500, "input_length": 1200, "output_length": 7, "hash_ids": [1, 2, 3]}',
    "burstgpt": "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,"
    "Total tokens,Log Type\n5,a-1,2,GPT-4,30,4,34,API log\n6.5,,3,GPT-4,1200,7,1207,API log\n",
    "vidur": "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,30,4\n1.5,1200,7\n",
    "llmservingsim": '{"input_toks":30,"output_toks":4,"arrival_time_ns":100}\n\n'
    '{"input_toks":1200,"output_toks":7,"arrival_time_ns":1500000100}\n',
    "spreadsheet": "My trace\nArrived_At;num_prefill_tokens;num_decode_tokens\n0;30;4\n1,5;1200;7",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", SAME)
def test_every_format_gives_the_same_requests(name, encoding, tmp_path):
    (tmp_path / "trace").write_bytes(SAME[name].encode(encoding))
    read = [
        (r.arrival_seconds, r.prompt_tokens, r.output_tokens)
        for r in read_trace(tmp_path / "trace")
    ]
    assert read == [(0, 30, 4), (pytest.approx(1.5), 1200, 7)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AZURE.replace(",1200,", ",many,"), "line 3: ContextTokens is 'many'"),
        (AZURE.replace(",1200,", ",1,200,"), "line 3 has more cells"),
        (AZURE.replace("02-02", "01-02"), "line 3: it arrives before"),
        (AZURE.replace("2024-02-01", "1 Feb"), "line 2: TIMESTAMP is"),
        (AZURE + AZURE.splitlines(True)[-1] * 9000 + "x,1,1", "line 9004: TIMESTAMP"),
        (SAME["mooncake"][:-9], "line 2 is not one JSON object"),
        (SAME["mooncake"].replace("[0]", '"0"'), "line 1: hash_ids must be"),
        ("a,b\n1,2\n", "no heading that npucc knows"),
        ("", "holds no request"),
    ],
    ids=range(9),
)
def test_a_bad_row_is_refused_with_its_line(text, message, tmp_path):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(Error, match=message):
        list(read_trace(tmp_path / "trace"))
