"""Subscribes to a forward-pass publisher, and prints each record as a JSON line.

It decodes into strict types, as Dynamo does, so a wrong key or number type stops it.
"""

import sys

import msgspec
import zmq

MOST_HEARTBEATS = 60


class Queued(msgspec.Struct, forbid_unknown_fields=True):
    num_prefill_requests: int
    sum_prefill_tokens: int
    var_prefill_length: float
    num_decode_requests: int
    sum_decode_kv_tokens: int
    var_decode_kv_tokens: float


class Scheduled(Queued):
    sum_prefill_kv_tokens: int


class Record(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    worker_id: str
    dp_rank: int
    counter_id: int
    wall_time: float
    scheduled_requests: Scheduled
    queued_requests: Queued


def main(endpoint: str) -> None:
    socket = zmq.Context().socket(zmq.SUB)
    socket.setsockopt(zmq.RCVTIMEO, 60_000)
    socket.subscribe(b"")
    socket.connect(endpoint)
    heartbeats = 0
    while heartbeats < MOST_HEARTBEATS:
        topic, sequence, payload = socket.recv_multipart()
        record = msgspec.msgpack.decode(payload, type=Record)
        assert (topic, sequence) == (b"", record.counter_id.to_bytes(8, "big"))
        assert (record.version, record.dp_rank) == (1, 0)
        heartbeats += record.wall_time == 0
        print(msgspec.json.encode(record).decode(), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
