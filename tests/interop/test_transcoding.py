"""The same REST requests go to Tidegate and to Envoy's transcoder, over one back end that mostly mirrors them.

Python's json_format is a second judge of what the JSON means.
"""

import http.client
import json
import math
import random
import struct

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

import proxies
from processes import PATIENCE, Site, eventually

# Each is an HTTP method, a target, and perhaps a JSON body.
AGREED = (
    r"""
GET /v1/things
GET /v1/things/a
GET /v1/things/special
GET /v1/things/a%2Fb
GET /v1/things/%2523
GET /v1/things/a%20b+c
GET /v1/things/%C3%A9%F0%9F%8C%8A
GET /v1/things/a.b-c_d~e
GET /v1/things/a:b
GET /v1/things/a%3Awatch
GET /v1/things/a?name=n
GET /v1//things
GET /v1/things/%zz
GET /v1/owners/o/things/t
GET /v1/owners/o/things/t?child.id=c
GET /v1/shelves/1/books/2
GET /v1/shelves/a%2Fb/books/c%20d
GET /v1/shelves/1/books
GET /v1/shelves/1/books/2/3
GET /v1/files/a
GET /v1/files/a/b/c.txt
GET /v1/files/a%2Fb/c%20d
GET /v1/files/a/b:stat
GET /v1/files/a/b:other
GET /v1/any/x/y
GET /v1/typed/-5/18446744073709551615/true/COLOUR_RED/1.5
GET /v1/typed/x/1/true/1/1
GET /v1/typed/1/-1/true/1/1
GET /v1/typed/2147483648/1/true/1/1
GET /v1/typed/1/1/true/MAUVE/1
DELETE /v1/things/a
DELETE /v1/things/a?boolValue=true
REPORT /v1/things/a
PUT /v1/every/a
GET /v1/every/a?name=n
GET /v1/nothing
GET /V1/things
GET /v1/things?
GET /v1/things?id
GET /v1/things?id=a&&name=b
GET /v1/things?id=a=b
GET /v1/things?id=a+b%2Bc%26d
GET /v1/things?%69d=a
GET /v1/things?displayName=d
GET /v1/things?display_name=d
GET /v1/things?alias=a
GET /v1/things?renamed=a
GET /v1/things?payment=foo
GET /v1/things?child.payment=foo
GET /v1/things?child=a
GET /v1/things?child.child.child.id=deep&child.name=n
GET /v1/things?counts.a=1
GET /v1/things?tags=a&tags=b,c&tags=
GET /v1/things?numbers=1&numbers=-2&numbers=9007199254740993
GET /v1/things?int32Value=-2147483648&uint32Value=4294967295&sint32Value=-1
GET /v1/things?int64Value=-9223372036854775808&fixed64Value=18446744073709551615
GET /v1/things?int64Value=9223372036854775808
GET /v1/things?int32Value=1.5
GET /v1/things?int32Value=
GET /v1/things?floatValue=0.1&doubleValue=0.1
GET /v1/things?floatValue=NaN&doubleValue=-Infinity
GET /v1/things?floatValue=1e39
GET /v1/things?boolValue=true
GET /v1/things?boolValue=1
GET /v1/things?boolValue=maybe
GET /v1/things?bytesValue=aGk%3D
GET /v1/things?bytesValue=-_8
GET /v1/things?bytesValue=!
GET /v1/things?colour=COLOUR_GREEN&colours=1&colours=COLOUR_GREEN
GET /v1/things?colour=colour_red
GET /v1/things?maybe=0
GET /v1/things?right=0
GET /v1/things?left=a&right=1
GET /v1/things?time=2020-02-29T12:00:00.5Z
GET /v1/things?time=2020-01-01T01:00:00%2B01:00
GET /v1/things?time=yesterday
GET /v1/things?time.seconds=60
GET /v1/things?duration=-1.000000001s
GET /v1/things?duration=5
GET /v1/things?updateMask=displayName,child.id
GET /v1/things?update_mask=display_name
GET /v1/things?wrappedInt=5&wrappedBool=false&wrappedString=
GET /v1/things?wrappedInt.value=5
GET /v1/things?anything=text
POST /v1/things
POST /v1/things {}
POST /v1/things {"id": "a", "display_name": "d", "alias": "r"}
POST /v1/things {"name": "\u00e9\ud83c\udf0a\n\"\\\u0000</script>"}
POST /v1/things {"name": "\ud83c"}
POST /v1/things {"int32Value": "7", "int64Value": 7, "uint64Value": "18446744073709551615"}
POST /v1/things {"int64Value": 9007199254740993}
POST /v1/things {"int32Value": 1e2, "uint32Value": 1.0}
POST /v1/things {"int32Value": 1.5}
POST /v1/things {"int32Value": ""}
POST /v1/things {"int32Value": " 1"}
POST /v1/things {"int32Value": true}
POST /v1/things {"int32Value": 2147483648}
POST /v1/things {"uint32Value": -1}
POST /v1/things {"uint64Value": 18446744073709551616}
POST /v1/things {"floatValue": 1.5, "doubleValue": 1.7976931348623157e308}
POST /v1/things {"floatValue": "Infinity", "doubleValue": "NaN"}
POST /v1/things {"doubleValue": "inf"}
POST /v1/things {"doubleValue": "nan"}
POST /v1/things {"doubleValue": "2.5"}
POST /v1/things {"floatValue": 1e39}
POST /v1/things {"doubleValue": 1e999}
POST /v1/things {"boolValue": 1}
POST /v1/things {"id": 5}
POST /v1/things {"bytesValue": "+/8="}
POST /v1/things {"bytesValue": "-_8"}
POST /v1/things {"bytesValue": "!"}
POST /v1/things {"colour": 2, "colours": ["COLOUR_RED", 0, 99]}
POST /v1/things {"colour": "MAUVE"}
POST /v1/things {"id": null, "child": null, "tags": null, "wrappedInt": null, "anything": null}
POST /v1/things {"children": [{"id": "a"}, {}, {"children": [{"numbers": [1, "2"]}]}]}
POST /v1/things {"counts": {"a": 1, "": 0, "é": "3"}}
POST /v1/things {"left": "a", "right": 1}
POST /v1/things {"left": null, "right": 1}
POST /v1/things {"time": "1972-01-01T10:00:20.021-05:00", "duration": "0.000001s"}
POST /v1/things {"time": "0001-01-01T00:00:00Z"}
POST /v1/things {"time": "10000-01-01T00:00:00Z"}
POST /v1/things {"time": "2021-02-29T00:00:00Z"}
POST /v1/things {"duration": "315576000001s"}
POST /v1/things {"duration": "-0.5s"}
POST /v1/things {"updateMask": "displayName,child.int32Value"}
POST /v1/things {"updateMask": ""}
POST /v1/things {"wrappedInt": "0", "wrappedBool": true, "wrappedString": "s"}
POST /v1/things {"extra": {"a": [1, "b", true, null, {"c": 2.5}], "d": {}}}
POST /v1/things {"anything": [[], {}]}
POST /v1/things {"packed": {"@type": "type.googleapis.com/test.mirror.v1.Thing", "id": "in"}}
POST /v1/things {"packed": {"id": "in", "@type": "type.googleapis.com/test.mirror.v1.Thing"}}
POST /v1/things {"packed": {"@type": "type.googleapis.com/google.protobuf.Duration", "value": "1s"}}
POST /v1/things {"packed": {"@type": "type.googleapis.com/no.Such"}}
POST /v1/things {"packed": {"id": "in"}}
POST /v1/things {"packed": {}}
POST /v1/echo {"script": {"code": 3, "message": "100% é"}}
POST /v1/things {"id": "a"
POST /v1/things {} {}
POST /v1/things []
POST /v1/things null
PUT /v1/things/a {"name": "n"}
PATCH /v1/things/n?updateMask=id&id=outer {"id": "c", "child": {"id": "d"}}
PATCH /v1/things/n
POST /v1/things/a:archive {"name": "n"}
POST /v1/things/a:b:archive {}
POST /v1/things/a:touch
POST /v1/things/a:touch?name=n {}
POST /v1/raw {not json
POST /v1/raw:stream {not json
POST /test.mirror.v1.MirrorService/Plain {"id": "a"}
POST /test.mirror.v1.MirrorService/Nothing {}
GET /v1/things/a:watch
POST /v1/things:many [{"id": "a"}, {"id": "b"}]
POST /v1/echo:collect [{"text": "a"}, {"text": "b"}]
GET /v1/echo/a:expand?script.replies=3
GET /v1/echo/a:expand
GET /v1/echo/a:expand?script.code=5&script.message=gone
""".strip().splitlines()
    + [f"GET /v1/echo/a?script.code={code}&script.message=m" for code in range(1, 17)]
)

REFUSED = (400, None)
# Each reason has its requests, with the status and the body that Tidegate gives.
DIFFERENT = {
    "A PATCH with no mask changes only the fields that it sends, as with grpc-gateway.": {
        'PATCH /v1/things/n {"id": "c"}': (200, {"child": {"id": "c", "name": "n"}, "updateMask": "id"}),
    },
    "A client escapes an id, and http.proto has the server undo that, but for a slash.": {
        "GET /v1/shelves/a%40b/books/c": (200, {"name": "shelves/a@b/books/c"}),
        "GET /v1/files/a%2Fb/c%3Fd": (200, {"name": "a%2Fb/c?d"}),
    },
    "ProtoJSON leaves out a default value of a field without presence.": {
        "GET /v1/files": (200, {}),
        "GET /v1/things?id=": (200, {}),
        "GET /v1/typed/0/0/false/2/-1e3": (200, {"doubleValue": -1000, "colour": "COLOUR_GREEN"}),
        'POST /v1/things {"id": "", "int32Value": 0, "tags": [], "counts": {}, "child": {}, "maybe": 0, "left": ""}': (
            200,
            {"child": {}, "maybe": 0, "left": ""},
        ),
    },
    "A field given twice, or text that is not UTF-8, is the caller's fault, not a bad gateway.": {
        "GET /v1/things/a?id=b": REFUSED,
        "GET /v1/things?id=a&id=b": REFUSED,
        'POST /v1/things {"id": "a", "id": "b"}': REFUSED,
        "GET /v1/things/%ff": REFUSED,
    },
    "A template has no empty last segment, and an empty id must not turn a call on one thing into a call on all.": {
        "GET /v1/things/a/": (404, None),
        "GET /v1/things/": (404, None),
    },
    "HTTP has 405 for a path with other methods, and a colon that starts no known verb is part of the id.": {
        "PUT /v1/things": (405, None),
        "POST /v1/things/a:unknown {}": (405, None),
    },
    "http.proto keeps repeated messages out of the query.": {
        "GET /v1/things?children.id=a": REFUSED,
    },
    "http.proto gives each field one place, so a field of the body is not in the query, and no body means none.": {
        'POST /v1/things?id=a {"name": "n"}': REFUSED,
        "PATCH /v1/things/n?child.id=q {}": REFUSED,
        'POST /v1/things/a:touch {"name": "n"}': REFUSED,
    },
    "The path names the resource, so a body cannot redirect the call to another.": {
        'PUT /v1/things/a {"id": "b"}': (200, {"id": "a"}),
    },
    "ProtoJSON allows an exponent in a whole number, quoted or not.": {
        "GET /v1/things?int32Value=1e2": (200, {"int32Value": 100}),
        'POST /v1/things {"int32Value": "1e2"}': (200, {"int32Value": 100}),
    },
    "A proto3 enum is open, so a number that it does not name is a value, in a query as in a body.": {
        "GET /v1/things?colour=99": (200, {"colour": 99}),
    },
    "A number out of range is refused, never changed.": {
        'POST /v1/things {"int64Value": -9223372036854775809}': REFUSED,
    },
    "ProtoJSON has true and false for a bool, and a name or a bare number for an enum; the rest would be guesses.": {
        "GET /v1/things?boolValue=yes": REFUSED,
        'POST /v1/things {"boolValue": "true"}': REFUSED,
        'POST /v1/things {"colour": "1"}': REFUSED,
    },
    "ProtoJSON writes a repeated field as one flat array, with no null in it.": {
        'POST /v1/things {"tags": [null]}': REFUSED,
        'POST /v1/things {"tags": "a"}': REFUSED,
        'POST /v1/things {"tags": [["a"]]}': REFUSED,
    },
    "ProtoJSON refuses an unknown field by default, so a misspelt name loses no data in silence.": {
        'POST /v1/things {"payment": 1}': REFUSED,
    },
    "This is not JSON.": {
        'POST /v1/things {"id": "a",}': REFUSED,
        "POST /v1/things {id: 'a'}": REFUSED,
    },
    "http.proto lets response_body pick any field, which Envoy does not support.": {
        'POST /v1/things/a/tags ["x", "y"]': (200, ["x", "y"]),
        'POST /v1/things/a/name "n"': (200, "n"),
        "GET /v1/things/a/child?child.id=c": (200, {"id": "c"}),
    },
    "An HttpBody may be one field of a request, beside a path variable.": {
        'POST /v1/things/a/attachment {"any": "bytes"}': (
            200,
            {"id": "a", "attachment": {"contentType": "application/json", "data": "eyJhbnkiOiAiYnl0ZXMifQ=="}},
        ),
    },
    "A method keeps its own path when it gains an HTTP rule.": {
        'POST /test.mirror.v1.MirrorService/Get {"id": "a"}': (200, {"id": "a"}),
    },
    "A stream that failed must not look complete to a client that cannot read trailers.": {
        "GET /v1/echo/a:expand?script.code=5&script.message=gone&script.replies=1": (
            200,
            [{"text": "a"}, {"error": {"code": 5, "message": "gone"}}],
        ),
    },
    "Google's error details are decoded even when the schema does not import them.": {
        'POST /v1/echo {"script": {"code": 3, "message": "100% é", "reason": "WHY"}}': (
            400,
            {
                "code": 3,
                "message": "100% é",
                "details": [
                    {"@type": "type.googleapis.com/google.rpc.ErrorInfo", "domain": "echo.test", "reason": "WHY"}
                ],
            },
        ),
    },
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("transcoding")


@pytest.fixture(scope="module")
def proxies_by_name(directory):
    with Site(directory) as site:
        backend = site.backend("--write-descriptors", "api.binpb").address
        servers = {"Tidegate": proxies.tidegate(site, backend), "Envoy": proxies.envoy_json(site, backend, "api.binpb")}
        eventually("discovery", lambda: answer(servers["Tidegate"], "GET /v1/things") == (200, {}))
        yield servers


def answer(server, request):
    """The status and the body. A refusal by the proxy is only a status, since each has its own words."""
    method, target, *body = request.split(" ", 2)
    connection = http.client.HTTPConnection(server.address, timeout=PATIENCE)
    connection.request(method, target, "".join(body).encode(), {"content-type": "application/json"})
    response = connection.getresponse()
    text = response.read().decode(errors="replace")
    connection.close()
    if response.status != 200 and "script" not in request:
        return response.status, None
    try:
        values = [json.loads(line) for line in text.splitlines()]
    except ValueError:
        return response.status, text
    return response.status, values[0] if len(values) == 1 else values


def test_both_give_the_same_answers(proxies_by_name):
    answers = {request: [answer(server, request) for server in proxies_by_name.values()] for request in AGREED}
    assert len(answers) >= 100
    assert {request: pair for request, pair in answers.items() if pair[0] != pair[1]} == {}


@pytest.mark.parametrize("reason", DIFFERENT)
def test_each_difference_is_meant(proxies_by_name, reason):
    for request, expected in DIFFERENT[reason].items():
        assert answer(proxies_by_name["Tidegate"], request) == expected, request
        assert answer(proxies_by_name["Envoy"], request) != expected, request


def random_thing(thing_class, chance, depth=0):
    """A message with values at the edges of their types, in every place that can hold one."""

    def finite(code):
        (number,) = struct.unpack(code, chance.randbytes(struct.calcsize(code)))
        return chance.choice([number if math.isfinite(number) else 0.0, -0.0, 2.0**63, 3.0])

    def real(code):
        return chance.choice([finite(code), finite(code), math.inf, -math.inf])

    def int64():
        return chance.randrange(-(2**63), 2**63) >> chance.choice([0, 10, 40])

    sign, nanos = chance.choice([-1, 1]), chance.randrange(10**9) // 1000 * chance.choice([0, 1, 1000])
    fields = {
        "name": "".join(chance.choices('a"\\\n\0é🌊', k=4)),
        "int64_value": int64(),
        "uint64_value": chance.randrange(2**64),
        "sint32_value": chance.randrange(-(2**31), 2**31),
        "float_value": real("f"),
        "double_value": real("d"),
        "bytes_value": chance.randbytes(chance.randrange(5)),
        "numbers": [int64(), int64()],
        "colours": [0, 2, 99],
        "counts": {"": 0, "a": -1},
        "right": 0,
        "time": {"seconds": chance.randrange(-62135596800, 253402300800), "nanos": nanos},
        "duration": {"seconds": sign * chance.choice([0, chance.randrange(315576000000)]), "nanos": sign * nanos},
        "update_mask": {"paths": ["display_name", "child.int32_value"]},
        "wrapped_int": {"value": int64()},
        "anything": {"number_value": finite("d")},
    }
    thing = thing_class(**dict(chance.sample(sorted(fields.items()), 6)))
    if depth < 2 and chance.random() < 0.5:
        name, code = chance.choice([("DoubleValue", "d"), ("FloatValue", "f")])
        wrapper = thing.DESCRIPTOR.file.pool.FindMessageTypeByName(f"google.protobuf.{name}")
        wrapped = message_factory.GetMessageClass(wrapper)(value=real(code))
        held = chance.choice([wrapped, random_thing(thing_class, chance, depth + 1)])
        thing.packed.type_url = f"type.googleapis.com/{held.DESCRIPTOR.full_name}"
        thing.packed.value = held.SerializeToString(deterministic=True)
    return thing


def test_python_gets_back_the_very_message_that_it_sent(proxies_by_name, directory):
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString((directory / "api.binpb").read_bytes()).file:
        pool.Add(file)
    thing_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("test.mirror.v1.Thing"))

    def exactly(value):
        """Python's own spelling of it, in which -0.0 is not 0."""
        thing = json_format.ParseDict(value, thing_class(), descriptor_pool=pool)
        return json_format.MessageToJson(thing, descriptor_pool=pool, sort_keys=True)

    chance = random.Random(1)
    for _ in range(500):
        sent = json_format.MessageToDict(random_thing(thing_class, chance), descriptor_pool=pool)
        status, back = answer(proxies_by_name["Tidegate"], f"POST /v1/things {json.dumps(sent)}")
        assert status == 200, sent
        assert exactly(back) == exactly(sent)
