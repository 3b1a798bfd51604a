package replica

import (
	"errors"
	"sort"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/raft"
	"github.com/rafthost/raft-host/internal/core/wal"
)

// A logIndex says where in the host's log a replica's entries are. It has one extent
// for each synced record whose entries somebody may still need. It is not stored: a
// restart builds it as it reads the log.
type logIndex struct {
	extents runq.FIFO[extent]
	// diskBytes is the size of their records.
	diskBytes int64
}

// An extent is one record. It holds the entries from first up to the next extent's first.
// Any beyond those were overwritten.
type extent struct {
	first uint64
	wal.Part
}

const (
	extentBytes = 24
	// One read of the log takes records until it has readBytes or readRecords of them.
	readBytes   = 1 << 20
	readRecords = 1024
)

// add notes a record that replaces the entries from first on. With a zero part it has
// none of its own.
func (x *logIndex) add(first uint64, part wal.Part) {
	for all := x.extents.All(); len(all) > 0 && all[len(all)-1].first >= first; all = all[:len(all)-1] {
		x.diskBytes -= int64(x.extents.PopBack().Bytes)
	}
	if part.Bytes > 0 {
		x.extents.Push(extent{first, part})
		x.diskBytes += int64(part.Bytes)
	}
}

// dropThrough forgets the records that hold nothing after an index. The log's durable
// part ends at last.
func (x *logIndex) dropThrough(index, last uint64) {
	for all := x.extents.All(); len(all) > 1 && all[1].first <= index+1 || len(all) == 1 && last <= index; all = all[1:] {
		x.diskBytes -= int64(x.extents.Pop().Bytes)
	}
}

// before returns the last index that lies before the nth extent, or last if there is
// no such extent.
func (x *logIndex) before(n int, last uint64) uint64 {
	if all := x.extents.All(); n < len(all) {
		return min(all[n].first-1, last)
	}
	return last
}

// inSegmentsBefore counts the extents that lie before a segment.
func (x *logIndex) inSegmentsBefore(segment uint64) int {
	all := x.extents.All()
	return sort.Search(len(all), func(i int) bool { return uint64(all[i].Segment) >= segment })
}

func (x *logIndex) memoryBytes() int64 { return int64(x.extents.Len()) * extentBytes }

// A LogRead is a read of some of a replica's entries from the host's log.
type LogRead struct {
	after, through uint64
	parts          []wal.Part
}

// plan returns a read of the entries after one index, through another at most.
func (x *logIndex) plan(after, through uint64) LogRead {
	all := x.extents.All()
	i := max(0, sort.Search(len(all), func(i int) bool { return all[i].first > after+1 })-1)
	read := LogRead{after: after}
	for size := 0; i < len(all) && all[i].first <= through && size < readBytes && len(read.parts) < readRecords; i++ {
		read.parts, size = append(read.parts, all[i].Part), size+int(all[i].Bytes)
	}
	read.through = x.before(i, through)
	return read
}

// Run waits for the disk.
func (read LogRead) Run(log *wal.Log) (entries []raft.Entry, err error) {
	err = log.ReadParts(read.parts, func(record []byte) error {
		return codec.DecodeBatch(record, func(r *codec.Record) error {
			for _, e := range r.Entries {
				if e.Index > read.after && e.Index <= read.through {
					entries = append(entries[:min(uint64(len(entries)), e.Index-read.after-1)], e)
				}
			}
			return nil
		})
	})
	if n := uint64(len(entries)); err == nil && (n == 0 || n != read.through-read.after || entries[n-1].Index != read.through) {
		err = errors.New("the log lacks entries that its index names")
	}
	return entries, err
}
