package feed

import (
	"encoding/binary"

	"github.com/rafthost/raft-host/internal/base/feedfmt"
	"github.com/rafthost/raft-host/shard"
)

const (
	// maxScanBytes bounds how long a query holds up its shard.
	maxScanBytes = 1 << 20
	// A page ends in the middle of a command only to stay within maxPageBytes.
	maxPageBytes = 4 << 20
	// readAheadBytes usually spares a second read to find the end of a command.
	readAheadBytes = 16 << 10
)

// A ReadFunc appends a history's stored bytes between two offsets to b.
type ReadFunc func(b []byte, from, to uint64) ([]byte, error)

// Query implements [shard.Feed.QueryFeed]: it answers the host's query from the stored bytes.
func (l *Log) Query(query []byte, state State, read ReadFunc) ([]byte, error) {
	q, err := feedfmt.DecodeQuery(query)
	if err != nil {
		return nil, err
	}
	p := feedfmt.Page{Status: l.status(state), Start: q.After, End: q.After}
	switch {
	case q.After == feedfmt.Position{}:
	case q.After.Offset < l.oldest+feedfmt.CheckBytes || q.After.Offset > l.head.Offset:
		p.Lost = true
	case q.After != l.head:
		err = fill(&p, q, read)
	}
	return p.Encode(), err
}

// fill gives a page the records that follow its start, if that is a position of this history.
func fill(p *feedfmt.Page, q feedfmt.Query, read ReadFunc) error {
	head, scanBytes := p.Head.Offset, min(q.Bytes, maxScanBytes)
	data, err := read(nil, q.After.Offset-feedfmt.CheckBytes, min(head, q.After.Offset+scanBytes+min(scanBytes, readAheadBytes)))
	if err != nil {
		return err
	}
	if p.Lost = feedfmt.CheckAt(data) != q.After.Check; p.Lost || scanBytes == 0 {
		return nil
	}
	data = data[feedfmt.CheckBytes:]
	written := p.End // what p.Records reach
	for p.End.Offset < head {
		r, size := feedfmt.NextRecord(data, p.End.Offset)
		if size == 0 {
			have := p.End.Offset + uint64(len(data))
			// Only a made-up position can lead into the middle of a record.
			if p.Lost = have == head || len(data) > 2*shard.MaxCommandBytes; p.Lost {
				return nil
			}
			if data, err = read(data, have, min(head, have+max(maxScanBytes, uint64(len(data))))); err != nil {
				return err
			}
			continue
		}
		sameCommand := r.End.Check == p.End.Check
		if !sameCommand && p.End.Offset-p.Start.Offset >= scanBytes {
			break
		}
		if r.Kind != feedfmt.Keyed || feedfmt.InRange(r.Key, q.From, q.End) {
			if len(p.Records) > 0 && len(p.Records)+size > maxPageBytes {
				p.Partial = sameCommand
				break
			}
			if written != p.End {
				skipped := binary.AppendUvarint(nil, p.End.Offset-written.Offset)
				p.Records = feedfmt.AppendRecord(p.Records, feedfmt.Skip, nil, skipped, nil, p.End.Check)
			}
			p.Records, written = append(p.Records, data[:size]...), r.End
		}
		if data, p.End = data[size:], r.End; r.Kind == feedfmt.Split {
			break
		}
	}
	return nil
}
