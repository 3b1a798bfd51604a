package results

import (
	"bytes"
	"encoding/binary"

	"github.com/rafthost/raft-host/internal/base/packing"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/shard"
)

// Append appends the whole table. Equal tables give equal bytes:
//
//	time, watermark                                      varints
//	for each client, from the quietest:
//	    id                                               8 bytes
//	    index, floor, highest, number of results         varints
//	    for each result: seq, length, bytes
func (t *Table) Append(b []byte) []byte {
	b = appendUints(appendTime(b, t.unixMicro, t.appVersion), t.watermark)
	for c := t.oldest; c != nil; c = c.newer {
		b = binary.LittleEndian.AppendUint64(b, c.id)
		b = appendUints(b, c.index, c.floor, c.highest, uint64(len(c.results)))
		for _, r := range c.results {
			b = codec.AppendSized(binary.AppendUvarint(b, r.seq), r.data)
		}
	}
	return b
}

// Load replaces the table with one that Append wrote.
func (t *Table) Load(b []byte) error {
	in := codec.NewCursor(b)
	t.Reset()
	t.readTime(&in)
	t.watermark = in.Uint()
	for in.More() {
		c := t.add(in.Fixed())
		c.index, c.floor, c.highest = in.Uint(), in.Uint(), in.Uint()
		for n := in.Uint(); n > 0 && in.Err() == nil; n-- {
			r := result{in.Uint(), bytes.Clone(in.Bytes())}
			c.results = append(c.results, r)
			t.bytes += resultOverhead + uint64(len(r.data))
		}
	}
	return in.Err()
}

// AppendEntry begins an entry's part of a journal, which records changes to a
// table too large to store whole at each commit:
//
//	for each entry: index, time, number of commands that ran     varints
//	    for each of those: client (8 bytes), seq, floor, length, result
func AppendEntry(journal []byte, index uint64, unixMicro int64, appVersion uint32, ran int) []byte {
	return appendUints(appendTime(appendUints(journal, index), unixMicro, appVersion), uint64(ran))
}

// AppendResult adds a command that ran to a journal.
func AppendResult(journal []byte, id shard.RequestID, data []byte) []byte {
	journal = binary.LittleEndian.AppendUint64(journal, id.Client)
	return codec.AppendSized(appendUints(journal, id.Seq, id.Floor), data)
}

// Replay repeats the changes in a journal.
func (t *Table) Replay(journal []byte) error {
	in := codec.NewCursor(journal)
	for in.More() {
		index := in.Uint()
		t.readTime(&in)
		for n := in.Uint(); n > 0 && in.Err() == nil; n-- {
			id := shard.RequestID{Client: in.Fixed(), Seq: in.Uint(), Floor: in.Uint()}
			t.Save(t.reserve(t.client(id.Client), &id, index), bytes.Clone(in.Bytes()))
		}
		t.Settle(index)
	}
	return in.Err()
}

// hasAppVersion is set in a time, which is never negative, when the application's
// version follows it. That version is zero at level 1, and is then left out.
const hasAppVersion = 1 << 63

func appendTime(b []byte, unixMicro int64, appVersion uint32) []byte {
	if appVersion == 0 {
		return appendUints(b, uint64(unixMicro))
	}
	return appendUints(b, uint64(unixMicro)|hasAppVersion, uint64(appVersion))
}

func (t *Table) readTime(in *codec.Cursor) {
	time := in.Uint()
	if t.Clock(int64(time &^ hasAppVersion)); time&hasAppVersion != 0 {
		t.AppVersion(uint32(in.Uint()))
	}
}

func appendUints(b []byte, vs ...uint64) []byte {
	for _, v := range vs {
		b = binary.AppendUvarint(b, v)
	}
	return b
}

// Pack codes the table, which stays in this process.
func (t *Table) Pack(c *packing.Coder) {
	var b []byte
	if !c.Unpacking() {
		b = t.Append(nil)
	}
	if packing.Bytes(c, &b); c.Unpacking() {
		_ = t.Load(b) // It cannot fail on what Append wrote.
	}
}
