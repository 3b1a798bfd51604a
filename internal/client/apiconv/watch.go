package apiconv

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"unicode/utf8"

	"github.com/rafthost/raft-host/feed"
	"github.com/rafthost/raft-host/internal/base/cursor"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/shard"
)

// WatchToProto copies the key.
func WatchToProto(r ops.WatchRequest) *pb.WatchRequest {
	return &pb.WatchRequest{Key: bytes.Clone(r.Key), Exact: r.Exact, Initial: r.Initial, After: r.After, KeysOnly: r.KeysOnly}
}

// WatchFromProto shares the key.
func WatchFromProto(r *pb.WatchRequest) ops.WatchRequest {
	return ops.WatchRequest{Key: r.GetKey(), Exact: r.GetExact(), Initial: r.GetInitial(), After: r.GetAfter(), KeysOnly: r.GetKeysOnly()}
}

// EventToProto shares the key and the value.
func EventToProto(e *ops.Event) *pb.Event {
	return &pb.Event{
		Type: pb.Event_Type(e.Type), Key: e.Key, Value: e.Value, Version: e.Version, Expires: e.Expires,
		Op: pb.Op_Kind(e.Op), More: e.More, FirstSlot: uint32(e.FirstSlot), LastSlot: uint32(e.LastSlot),
	}
}

// ChangesToProto appends the encoded events to a buffer, which the update then shares.
func ChangesToProto(buffer []byte, id uint64, c *ops.Changes) (_ []byte, update *pb.WatchManyResponse_Update) {
	start := len(buffer)
	for i := range c.Events {
		e := &c.Events[i]
		var more uint64
		if e.More {
			more = 1
		}
		for _, n := range [...]uint64{
			uint64(e.Type), uint64(e.Op), more, e.Version, uint64(e.Expires), uint64(e.FirstSlot), uint64(e.LastSlot),
			e.Position.Offset, uint64(e.Position.Check), uint64(len(e.Key)),
		} {
			buffer = binary.AppendUvarint(buffer, n)
		}
		buffer = append(binary.AppendUvarint(append(buffer, e.Key...), uint64(len(e.Value))), e.Value...)
	}
	s := &c.Step
	return buffer, &pb.WatchManyResponse_Update{
		Id: id, Events: buffer[start:], Shard: uint64(s.End.Shard), Offset: s.End.Offset, Check: s.End.Check,
		Child: uint64(s.Child), Last: s.Last, Synced: c.Synced,
	}
}

// ChangesFromProto appends the events to buffer[:0]. They share their bytes with the update.
func ChangesFromProto(buffer []ops.Event, u *pb.WatchManyResponse_Update) (ops.Changes, error) {
	end := feed.Place{Shard: shard.ID(u.GetShard()), Position: feed.Position{Offset: u.GetOffset(), Check: u.GetCheck()}}
	changes := ops.Changes{Events: buffer[:0], Step: feed.Batch{End: end, Child: shard.ID(u.GetChild()), Last: u.GetLast()}, Synced: u.GetSynced()}
	in := cursor.New(u.GetEvents())
	for in.More() {
		var e ops.Event
		e.Type, e.Op, e.More, e.Version, e.Expires = ops.EventType(in.Uint()), ops.Kind(in.Uint()), in.Uint() != 0, in.Uint(), int64(in.Uint())
		e.FirstSlot, e.LastSlot, e.Position = uint16(in.Uint()), uint16(in.Uint()), feed.Position{Offset: in.Uint(), Check: uint32(in.Uint())}
		e.Key, e.Value = in.Bytes(), in.Bytes()
		changes.Events = append(changes.Events, e)
	}
	if in.Err() != nil {
		return ops.Changes{}, fmt.Errorf("the host's events: %w", in.Err())
	}
	return changes, nil
}

// A WatchLine is one line of JSON of a watch, on the command line and over plain HTTP.
type WatchLine struct {
	Type        string     `json:"type"`
	Key         *string    `json:"key,omitempty"`
	KeyBase64   *[]byte    `json:"key_base64,omitempty"`
	Value       *string    `json:"value,omitempty"`
	ValueBase64 *[]byte    `json:"value_base64,omitempty"`
	Version     uint64     `json:"version,omitempty"`
	Expires     int64      `json:"expires,omitempty"`
	Slots       *[2]uint16 `json:"slots,omitempty"`
	More        bool       `json:"more,omitempty"`
	Error       string     `json:"error,omitempty"`
	Cursor      string     `json:"cursor"`
}

// NewWatchLine returns the line of an event, given the cursor after it.
func NewWatchLine(e *ops.Event, keysOnly bool, cursor string) WatchLine {
	line := WatchLine{Type: e.Type.String(), Version: e.Version, Expires: e.Expires, More: e.More, Cursor: cursor}
	switch e.Type {
	case ops.EventFlush:
		line.Slots = &[2]uint16{e.FirstSlot, e.LastSlot}
	case ops.EventPut, ops.EventDelete, ops.EventExpire:
		line.Key, line.KeyBase64 = TextOrBase64(e.Key)
	}
	if e.Type == ops.EventPut && !keysOnly {
		line.Value, line.ValueBase64 = TextOrBase64(e.Value)
	}
	return line
}

// TextOrBase64 returns data as the one of two JSON fields that can hold it.
func TextOrBase64(data []byte) (*string, *[]byte) {
	if utf8.Valid(data) {
		return new(string(data)), nil
	}
	return nil, &data
}
