package codec

import (
	"encoding/binary"
	"errors"
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

const samples = 500

func encodeFrame(f *Frame) []byte {
	b := AppendHeader(nil, f.Header)
	if f.HasBeat {
		b = AppendBeat(b, f.Beat)
	}
	for i := range f.Messages {
		b = AppendMessage(b, &f.Messages[i])
	}
	for i := range f.Requests {
		b = AppendRequest(b, &f.Requests[i])
	}
	for i := range f.Replies {
		b = AppendReply(b, &f.Replies[i])
	}
	for _, p := range f.Placeholders {
		b = AppendPlaceholder(b, p)
	}
	for _, p := range f.Pieces {
		b = AppendPiece(b, p)
	}
	b = AppendSentBelow(b, f.SentBelow)
	return b
}

func decodeFrame(b []byte) (*Frame, error) {
	f := new(Frame)
	err := f.Decode(b, sender, receiver)
	f.entries = nil
	for i := range f.Pieces {
		f.Pieces[i].Data = slices.Clone(f.Pieces[i].Data) // they alone alias the input
	}
	return f, err
}

func encodeBatch(records []Record) (b []byte) {
	for i := range records {
		b = AppendRecord(b, &records[i])
	}
	return b
}

func decodeBatch(b []byte) (records []Record, err error) {
	err = DecodeBatch(b, func(r *Record) error {
		records = append(records, *r)
		records[len(records)-1].Entries = append(r.Entries[:0:0], r.Entries...)
		if len(r.Entries) == 0 {
			records[len(records)-1].Entries = nil
		}
		return nil
	})
	return records, err
}

// holdToSchema checks both directions between the package's code and the generated.
func holdToSchema[T any](t *testing.T, own T, generated proto.Message, encode func(T) []byte, decode func([]byte) (T, error)) {
	t.Helper()
	read := generated.ProtoReflect().New().Interface()
	if err := proto.Unmarshal(encode(own), read); err != nil || !proto.Equal(read, generated) {
		t.Fatalf("the generated code read %v, %v\nwant %v", read, err, generated)
	}
	var unknown []byte
	for _, kind := range []protowire.Type{protowire.VarintType, protowire.BytesType} {
		unknown = append(protowire.AppendTag(unknown, 99, kind), 0)
	}
	unknown = protowire.AppendFixed32(protowire.AppendTag(unknown, 99, protowire.Fixed32Type), 1)
	for _, b := range [][]byte{encode(own), marshal(generated), append(marshal(generated), unknown...)} {
		got, err := decode(b)
		clear(b) // nothing may alias the input
		if err != nil || !reflect.DeepEqual(got, own) {
			t.Fatalf("decoded %+v, %v\nwant %+v", got, err, own)
		}
	}
}

func TestFramesFollowTheSchema(t *testing.T) {
	for seed := range uint64(samples) {
		own, generated := newSampler(seed).frame()
		holdToSchema(t, own, generated, encodeFrame, decodeFrame)
	}
}

func TestRecordsFollowTheSchema(t *testing.T) {
	for seed := range uint64(samples) {
		s := newSampler(seed)
		own, generated := several(s, s.record)
		holdToSchema(t, own, &wire.Batch{Records: generated}, encodeBatch, decodeBatch)
	}
}

// The engine keeps a frame's messages, and copies of their entries, while it decodes the next into the same Frame.
func TestAReusedFrameLeavesEarlierMessagesAlone(t *testing.T) {
	var f Frame
	var got, want []Message
	for seed := range uint64(samples) {
		own, _ := newSampler(seed).frame()
		if err := f.Decode(encodeFrame(own), sender, receiver); err != nil {
			t.Fatal(err)
		}
		for i := range f.Messages {
			f.Messages[i].Entries = slices.Clone(f.Messages[i].Entries)
		}
		got, want = append(got, f.Messages...), append(want, own.Messages...)
	}
	if !reflect.DeepEqual(got, want) {
		t.Error("a later frame changed an earlier one's messages")
	}
}

func sameCommands(a, b []Command) bool {
	return slices.EqualFunc(a, b, func(a, b Command) bool {
		return a.ID == b.ID && a.After == b.After && slices.Equal(a.Data, b.Data) && reflect.DeepEqual(a.Trace, b.Trace)
	})
}

func (s sampler) commands() (commands []Command) {
	for i := range s.IntN(8) {
		commands = append(commands, s.command())
		if i > 0 && s.coin() {
			commands[i].ID = commands[i-1].ID
			commands[i].ID.Seq++
		}
	}
	return commands
}

func TestCommandsRoundTrip(t *testing.T) {
	for seed := range uint64(samples) {
		s := newSampler(seed)
		want, when := s.commands(), int64(s.index())
		got, gotWhen, err := DecodeCommands(nil, AppendCommands(nil, when, want))
		if err != nil || gotWhen != when || !sameCommands(got, want) {
			t.Fatalf("seed %d: decoded %v at %d, %v\nwant %v at %d", seed, got, gotWhen, err, want, when)
		}
	}
}

// Entries outlive the release that wrote them.
func TestCommandsKeepTheirBytes(t *testing.T) {
	got := AppendCommands(nil, 300, []Command{
		{ID: shard.RequestID{Client: 0xab, Seq: 5, Floor: 4, Since: 9}, Data: []byte("hi")},
		{ID: shard.RequestID{Client: 0xab, Seq: 7, Floor: 4, Since: 9}, After: 5},
	})
	want := "\xac\x02" + "\x07\xab\x00\x00\x00\x00\x00\x00\x00\x04\x09\x05\x02hi" + "\x08\x02\x02\x00"
	if string(got) != want {
		t.Errorf("encoded %x, want %x", got, want)
	}
}

func TestAdministrativeMessagesRoundTrip(t *testing.T) {
	change := shard.Change{Voters: []shard.HostID{1, 2}, Learners: []shard.HostID{3}, Hold: true, IfIndex: 4}
	roundTrip(t, change, EncodeChange, DecodeChange)
	first, _ := raft.FirstConfig([]shard.HostID{7, 8})
	roundTrip(t, RemovalReport{
		States: map[shard.ID]raft.FinalState{1: {}, 1 << 63: {Deleted: 2, Last: raft.Position{Index: 5, Term: 3}, Config: first}}, Hosts: []shard.HostID{7},
	}, EncodeRemovalReport, DecodeRemovalReport)
	roundTrip(t, []NewShard{{1, "a", []byte("p"), change.Voters, Limits{1, 2, 3}, 0}, {ID: 2}}, EncodeSpecs, DecodeSpecs)
	roundTrip(t, shard.Status{
		ID: 1, Kind: "k", Host: 2, Leader: 3, Term: 4, Last: 7, Commit: 6, Applied: 5, Asleep: true, Failure: "f",
		Membership: shard.Membership{
			Index: 8, Committed: true, Phase: shard.Joint, Target: change,
			Voters: []shard.HostID{9}, Outgoing: []shard.HostID{10}, Learners: []shard.HostID{11},
		},
		Members: []shard.Progress{{Host: 12, Reachable: true, Lag: 13}, {Copying: true, CopiedBytes: 14}},
		OldSide: shard.Side{Voters: 3, Reachable: 1}, NewSide: shard.Side{Voters: 5, Reachable: 4},
	}, EncodeStatus, DecodeStatus)
}

func roundTrip[T any](t *testing.T, want T, encode func(T) []byte, decode func([]byte) (T, error)) {
	t.Helper()
	if got, err := decode(encode(want)); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("decoded %+v, %v\nwant %+v", got, err, want)
	}
}

func TestARefusalKeepsItsCauseAndText(t *testing.T) {
	for _, cause := range causes {
		sent := fmt.Errorf("context: %w", cause)
		reply := Refusal(sent)
		if got := reply.Err(); got.Error() != sent.Error() || !errors.Is(errors.Unwrap(got), cause) {
			t.Errorf("%v came back as %v, caused by %v", sent, got, errors.Unwrap(got))
		}
	}
}

func TestMessagesThatBreakTheProtocolsAssumptionsAreRefused(t *testing.T) {
	const appendKind, snapshotKind = 5, 10
	for name, spoil := range map[string]func(entries, snapshot *wire.Message){
		"":                              func(_, _ *wire.Message) {},
		"shard zero":                    func(m, _ *wire.Message) { m.Shard = 0 },
		"index that would overflow":     func(_, m *wire.Message) { m.PrevIndex = 1 << 63 },
		"entries outside an append":     func(m, _ *wire.Message) { m.Kind = 1 },
		"entry without a term":          func(m, _ *wire.Message) { m.Entries[0].Term = 0 },
		"configuration entry with none": func(m, _ *wire.Message) { m.Entries[0].Config = nil },
		"configuration out of place":    func(m, _ *wire.Message) { m.Entries[0].Config.Index++ },
		"unknown phase":                 func(m, _ *wire.Message) { m.Entries[0].Config.Phase = 3 },
		"no voters":                     func(m, _ *wire.Message) { m.Entries[0].Config.Members = nil },
		"host twice":                    func(m, _ *wire.Message) { c := m.Entries[0].Config; c.Members = append(c.Members, c.Members[0]) },
		"replica not given out":         func(m, _ *wire.Message) { m.Entries[0].Config.NextReplica = 1 },
		"snapshot without a base":       func(_, m *wire.Message) { m.Snapshot = nil },
		"snapshot at index zero":        func(_, m *wire.Message) { m.Snapshot.Index, m.Snapshot.Config = 0, nil },
		"snapshot before its members":   func(_, m *wire.Message) { m.Snapshot.Config.Index = 9 },
		"snapshot that names a file":    func(_, m *wire.Message) { m.Snapshot.Image = &wire.Image{File: "x.snap"} },
	} {
		_, first := newSampler(1).config(4)
		_, second := newSampler(1).config(4)
		entries := &wire.Message{Shard: 1, Kind: appendKind, Term: 1, PrevIndex: 3, PrevTerm: 1, Entries: []*wire.Entry{{Term: 1, Kind: 1, Config: first}}}
		snapshot := &wire.Message{Shard: 1, Kind: snapshotKind, Term: 1, Snapshot: &wire.Base{Index: 8, Term: 1, Config: second}}
		spoil(entries, snapshot)
		_, err := decodeFrame(marshal(&wire.Frame{Messages: []*wire.Message{entries, snapshot}}))
		if errors.Is(err, ErrMalformed) != (name != "") {
			t.Errorf("%q: got %v", name, err)
		}
	}
}

func TestAnOversizedLengthIsRefusedBeforeAnythingIsAllocated(t *testing.T) {
	claim := func(num protowire.Number) []byte {
		return binary.AppendUvarint(protowire.AppendTag(nil, num, protowire.BytesType), 1<<30)
	}
	nest := func(num protowire.Number, b []byte) []byte { return appendBytes(nil, num, b) }
	frame := func(b []byte) error { _, err := decodeFrame(b); return err }
	batch := func(b []byte) error { _, err := decodeBatch(b); return err }
	commands := func(b []byte) error { _, _, err := DecodeCommands(nil, b); return err }
	// Two bytes make an empty member, which the generated code would allocate.
	members := slices.Repeat([]byte{4<<3 | byte(protowire.BytesType), 0}, 1<<20)
	for name, c := range map[string]struct {
		decode func([]byte) error
		input  []byte
	}{
		"message":              {frame, claim(5)},
		"entry":                {frame, nest(5, claim(12))},
		"entry's data":         {frame, nest(5, nest(12, claim(3)))},
		"entry's members":      {frame, nest(5, nest(12, nest(4, members)))},
		"image":                {frame, nest(5, nest(15, nest(5, claim(1))))},
		"snapshot's members":   {frame, nest(5, nest(15, nest(4, members)))},
		"request":              {frame, nest(6, claim(10))},
		"request that is real": {frame, nest(6, nest(10, make([]byte, shard.MaxCommandBytes+1)))},
		"reply":                {frame, nest(7, claim(6))},
		"status's members":     {func(b []byte) error { _, err := DecodeStatus(b); return err }, slices.Repeat([]byte{11<<3 | 2, 0}, 1<<20)},
		"specs":                {func(b []byte) error { _, err := DecodeSpecs(b); return err }, slices.Repeat([]byte{1<<3 | 2, 0}, 1<<20)},
		"record":               {batch, claim(1)},
		"record's entry":       {batch, nest(1, nest(9, claim(3)))},
		"command":              {commands, binary.AppendUvarint([]byte{0, 0, 1}, 1<<30)},
	} {
		_ = c.decode(c.input) // the generated code sets itself up on first use
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		err := c.decode(c.input)
		runtime.ReadMemStats(&after)
		if allocated := after.TotalAlloc - before.TotalAlloc; !errors.Is(err, ErrMalformed) || allocated > 16<<10 {
			t.Errorf("%s: got %v after allocating %d bytes", name, err, allocated)
		}
	}
}

func TestACrowdedFrameIsRefused(t *testing.T) {
	emptyReply := []byte{7<<3 | byte(protowire.BytesType), 0}
	f, err := decodeFrame(slices.Repeat(emptyReply, 2*MaxFrameItems))
	if !errors.Is(err, errCrowded) || len(f.Replies) > MaxFrameItems+1 {
		t.Errorf("got %v after %d replies", err, len(f.Replies))
	}
}

func TestAnEnvelopeHoldsWhatItsFrameDoes(t *testing.T) {
	want := Frame{
		Header: Header{1, 2, 3}, HasBeat: true, Beat: Beat{Sleepers: 4}, SentBelow: 5,
		Messages: []Message{
			{Shard: 6, Message: raft.Message{Kind: raft.MsgHeartbeat}}, {Shard: 7, Message: raft.Message{Kind: raft.MsgReject}},
		},
		Requests: []Request{{Shard: 8}}, Replies: []Reply{{Shard: 9}}, Placeholders: []Placeholder{{Shard: 10, Item: 11}},
		Pieces: []Piece{{Shard: 12, Size: 1, Data: []byte("x")}},
	}
	var e Envelope
	if err := e.Open(encodeFrame(&want)); err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, item := range e.Items {
		f, err := decodeFrame(item.Encoded)
		got = append(got, fmt.Sprint(item.Shard, item.Kind, item.Number, len(f.Messages), len(f.Requests), len(f.Replies), err))
	}
	items := []string{"6 0 0 1 0 0 <nil>", "7 2 0 1 0 0 <nil>", "8 1 0 0 1 0 <nil>", "9 0 0 0 0 1 <nil>", "10 3 11 0 0 0 <nil>"}
	if !slices.Equal(got, items) || e.Header != want.Header || e.Beat != want.Beat || e.SentBelow != 5 || !reflect.DeepEqual(e.Pieces, want.Pieces) {
		t.Errorf("the items are %q, in %+v", got, e)
	}
}
