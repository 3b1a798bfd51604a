package codec

import (
	"bytes"
	"fmt"
	"math"
	"slices"

	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/shard"
)

// HeaderBytes is the size of the Header that begins every frame.
const HeaderBytes = 3 * 9

// A Header places a frame among those between two hosts.
type Header struct {
	// Epoch is the sender's boot count, and ToEpoch the receiver's as far as
	// the sender knows.
	Epoch, ToEpoch uint64
	// Sequence rises with each frame on a lane.
	Sequence uint64
}

// A Beat is the heartbeat between two hosts.
type Beat struct {
	// Sleepers is a digest of the shards that the sender has told the receiver
	// to sleep in.
	Sleepers uint64
	Leaving  bool
	// Sent and Echo measure the round trip.
	Sent, Echo int64
	// AwaitsPieces asks the receiver for a frame with SentBelow.
	AwaitsPieces bool
}

// A Message is a protocol message of one shard.
type Message struct {
	Shard shard.ID
	raft.Message
	// Snapshot comes with a raft.MsgSnapshot.
	Snapshot *Snapshot
	// Traced names the timed requests in the entries, or a snapshot's trace.
	Traced []TracedEntry
	// Health, unless Healthy, makes the message a notice about its sender, which
	// holds for HealthTicks.
	Health      Health
	HealthTicks uint32
}

// Health says whether a replica can run its state machine.
type Health uint8

// The states of health.
const (
	Healthy Health = iota
	Stuck
	Failed
)

// A TracedEntry ties an entry to a request's trace.
type TracedEntry struct {
	Index uint64
	Trace Trace
	// Arrived is for the receiver to fill in. It is not sent.
	Arrived int64
}

// AppendHeader begins a frame. Its other parts may follow in any order.
func AppendHeader(b []byte, h Header) []byte {
	return appendFixed(appendFixed(appendFixed(b, 1, h.Epoch), 2, h.ToEpoch), 3, h.Sequence)
}

// AppendBeat adds a heartbeat to a frame.
func AppendBeat(b []byte, beat Beat) []byte {
	b, start := open(b, 4)
	b = appendBool(appendFixed(b, 1, beat.Sleepers), 2, beat.Leaving)
	b = appendFixed(appendFixed(b, 3, uint64(beat.Sent)), 4, uint64(beat.Echo))
	return finish(appendBool(b, 5, beat.AwaitsPieces), start)
}

// AppendMessage adds a message to a frame.
func AppendMessage(b []byte, m *Message) []byte {
	b, start := open(b, 5)
	b = appendUint(b, 1, uint64(m.Shard))
	b = appendUint(b, 2, uint64(m.Kind))
	b = appendUint(b, 3, uint64(m.From.Replica))
	b = appendUint(b, 4, uint64(m.To.Replica))
	b = appendUint(b, 5, m.Term)
	b = appendUint(b, 6, m.Prev.Index)
	b = appendUint(b, 7, m.Prev.Term)
	b = appendUint(b, 8, m.Commit)
	b = appendUint(b, 9, m.MinMatch)
	b = appendUint(b, 10, m.Match)
	b = appendUint(b, 11, m.Round)
	b = appendEntries(b, 12, m.Entries)
	b = appendUint(b, 13, m.Last.Index)
	b = appendUint(b, 14, m.Last.Term)
	if m.Snapshot != nil {
		b = appendMessage(b, 15, snapshotToWire(m.Snapshot))
	}
	b = appendBool(b, 16, m.Granted)
	b = appendBool(b, 17, m.Transfer)
	b = appendBool(b, 18, m.Pinned)
	for i := range m.Traced {
		var mark int
		b, mark = open(b, 19)
		b = finish(appendBytes(appendUint(b, 1, m.Traced[i].Index), 2, m.Traced[i].Trace[:]), mark)
	}
	if m.Health != Healthy {
		b = appendUint(appendUint(b, 24, uint64(m.Health)), 25, uint64(m.HealthTicks))
	}
	return finish(appendPositions(b, 20, m.Splits), start)
}

// AppendRequest adds a forwarded request to a frame.
func AppendRequest(b []byte, r *Request) []byte {
	b, start := open(b, 6)
	b = appendUint(b, 1, uint64(r.Shard))
	b = appendUint(b, 2, r.Caller.Token)
	b = appendUint(b, 3, uint64(r.Op))
	if r.ID.Client != 0 {
		b = appendFixed(b, 4, r.ID.Client)
	}
	b = appendUint(b, 5, r.ID.Seq)
	b = appendUint(b, 6, r.ID.Floor)
	b = appendUint(b, 7, r.ID.Since)
	b = appendUint(b, 8, r.After)
	b = appendUint(b, 9, r.Index)
	b = appendBytes(b, 10, r.Data)
	if r.Trace != nil {
		b = appendBytes(b, 11, r.Trace[:])
	}
	return finish(appendBool(b, 12, r.Relay), start)
}

// AppendReply adds a reply to a frame.
func AppendReply(b []byte, r *Reply) []byte {
	b, start := open(b, 7)
	b = appendUint(b, 1, uint64(r.Shard))
	b = appendUint(b, 2, r.Caller.Token)
	b = appendUint(b, 3, uint64(r.Code))
	b = appendUint(b, 4, r.Index)
	if r.Leader != 0 {
		b = appendFixed(b, 5, uint64(r.Leader))
	}
	return finish(appendBytes(b, 6, r.Data), start)
}

// A Frame is a decoded frame. Nothing in it but its pieces aliases the input.
type Frame struct {
	Header
	Beat     Beat
	HasBeat  bool
	Messages []Message
	Requests []Request
	Replies  []Reply

	Placeholders []Placeholder
	Pieces       []Piece
	// SentBelow says that no more will come of the large items below this number.
	SentBelow uint64

	// entries holds those of all the messages.
	entries []raft.Entry
}

// MaxFrameItems is the most messages, requests, replies and entries that a frame
// may hold. It keeps a small frame from decoding into much memory.
const MaxFrameItems = 1 << 19

// Decode replaces f with a frame that went between two hosts. It reuses f's slices,
// and those of its messages' entries.
func (f *Frame) Decode(b []byte, from, to shard.HostID) error {
	f.Reset()
	c := NewCursor(b)
	for room := MaxFrameItems; c.More(); room-- {
		switch num, v, b := c.field(); num {
		case 1:
			f.Epoch = v
		case 2:
			f.ToEpoch = v
		case 3:
			f.Sequence = v
		case 4:
			f.HasBeat = true
			c.Fail(f.Beat.decode(b))
		case 5:
			f.Messages = append(f.Messages, Message{})
			m := &f.Messages[len(f.Messages)-1]
			m.From.Host, m.To.Host = from, to
			c.Fail(f.decodeMessage(m, b, room))
			room -= len(m.Entries)
		case 6:
			f.Requests = append(f.Requests, Request{Caller: Caller{Host: from}})
			c.Fail(f.Requests[len(f.Requests)-1].decode(b))
		case 7:
			f.Replies = append(f.Replies, Reply{Caller: Caller{Host: to}})
			c.Fail(f.Replies[len(f.Replies)-1].decode(b))
		case 8:
			f.Placeholders = append(f.Placeholders, Placeholder{})
			c.Fail(f.Placeholders[len(f.Placeholders)-1].decode(b))
		case 9:
			f.Pieces = append(f.Pieces, Piece{})
			c.Fail(f.Pieces[len(f.Pieces)-1].decode(b))
		case 10:
			f.SentBelow = v
		}
		if room <= 0 {
			c.Fail(errCrowded)
		}
	}
	return c.Err()
}

var errCrowded = fmt.Errorf("%w: a frame holds at most %d items", ErrMalformed, MaxFrameItems)

// Reset empties the frame, so that it keeps nothing alive.
func (f *Frame) Reset() {
	clear(f.Messages)
	clear(f.Requests)
	clear(f.Replies)
	clear(f.Pieces)
	clear(f.entries)
	*f = Frame{
		Messages: f.Messages[:0], Requests: f.Requests[:0], Replies: f.Replies[:0], Placeholders: f.Placeholders[:0], Pieces: f.Pieces[:0],
		entries: f.entries[:0],
	}
}

func (beat *Beat) decode(b []byte) error {
	c := NewCursor(b)
	for c.More() {
		switch num, v, _ := c.field(); num {
		case 1:
			beat.Sleepers = v
		case 2:
			beat.Leaving = v != 0
		case 3:
			beat.Sent = int64(v)
		case 4:
			beat.Echo = int64(v)
		case 5:
			beat.AwaitsPieces = v != 0
		}
	}
	return c.Err()
}

func (f *Frame) decodeMessage(m *Message, b []byte, room int) error {
	c := NewCursor(b)
	for c.More() {
		switch num, v, b := c.field(); num {
		case 1:
			m.Shard = shard.ID(v)
		case 2:
			m.Kind = raft.MessageKind(min(v, math.MaxUint8))
		case 3:
			m.From.Replica = raft.ReplicaID(v)
		case 4:
			m.To.Replica = raft.ReplicaID(v)
		case 5:
			m.Term = v
		case 6:
			m.Prev.Index = v
		case 7:
			m.Prev.Term = v
		case 8:
			m.Commit = v
		case 9:
			m.MinMatch = v
		case 10:
			m.Match = v
		case 11:
			m.Round = v
		case 12:
			c.Fail(f.addEntry(m, b, room))
		case 13:
			m.Last.Index = v
		case 14:
			m.Last.Term = v
		case 15:
			var err error
			m.Snapshot, err = decodeSnapshot(b)
			c.Fail(err)
		case 16:
			m.Granted = v != 0
		case 17:
			m.Transfer = v != 0
		case 18:
			m.Pinned = v != 0
		case 19:
			c.Fail(m.addTraced(b))
		case 24:
			m.Health = Health(min(v, math.MaxUint8))
		case 25:
			m.HealthTicks = uint32(min(v, math.MaxUint32))
		case 20:
			var err error
			m.Splits, err = decodePositions(b)
			c.Fail(err)
		}
	}
	if c.Err() != nil {
		return c.Err()
	}
	return m.check()
}

// addEntry keeps the entries of all the messages in one array.
func (f *Frame) addEntry(m *Message, b []byte, room int) error {
	n := len(m.Entries)
	if n >= room {
		return errCrowded
	}
	e, err := decodeEntry(b, m.Prev.Index+uint64(n)+1)
	f.entries = append(f.entries, e)
	m.Entries = slices.Clip(f.entries[len(f.entries)-n-1:])
	return err
}

func (m *Message) check() error {
	ok := m.Shard != 0 && m.Prev.Index < math.MaxInt64 &&
		(len(m.Entries) == 0 || m.Kind == raft.MsgAppend && m.Entries[0].Index == m.Prev.Index+1 &&
			m.Entries[len(m.Entries)-1].Index == m.Prev.Index+uint64(len(m.Entries))) &&
		(m.Kind == raft.MsgSnapshot) == (m.Snapshot != nil)
	if m.Snapshot != nil {
		// A file's name means something only on the host that wrote it.
		ok = ok && m.Snapshot.Meta.Index != 0 && m.Snapshot.Image.File == ""
		m.SnapshotMeta = &m.Snapshot.Meta
	}
	m.expandSplits()
	if !ok {
		return fmt.Errorf("%w: message of kind %d for shard %d", ErrMalformed, m.Kind, m.Shard)
	}
	return nil
}

func (r *Request) decode(b []byte) error {
	c := NewCursor(b)
	for c.More() {
		switch num, v, b := c.field(); num {
		case 1:
			r.Shard = shard.ID(v)
		case 2:
			r.Caller.Token = v
		case 3:
			r.Op = Op(min(v, math.MaxUint8))
		case 4:
			r.ID.Client = v
		case 5:
			r.ID.Seq = v
		case 6:
			r.ID.Floor = v
		case 7:
			r.ID.Since = v
		case 8:
			r.After = v
		case 9:
			r.Index = v
		case 10:
			if len(b) > shard.MaxCommandBytes {
				return fmt.Errorf("%w: request of %d bytes", ErrMalformed, len(b))
			}
			r.Data = bytes.Clone(b)
		case 11:
			r.Trace = decodeTrace(b)
		case 12:
			r.Relay = v != 0
		}
	}
	return c.Err()
}

func (r *Reply) decode(b []byte) error {
	c := NewCursor(b)
	for c.More() {
		switch num, v, b := c.field(); num {
		case 1:
			r.Shard = shard.ID(v)
		case 2:
			r.Caller.Token = v
		case 3:
			r.Code = Code(min(v, math.MaxUint8))
		case 4:
			r.Index = v
		case 5:
			r.Leader = shard.HostID(v)
		case 6:
			r.Data = bytes.Clone(b)
		}
	}
	return c.Err()
}
