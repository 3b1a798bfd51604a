package controller

import (
	"bytes"
	"encoding/gob"
	"errors"
	"io"
	"slices"

	"github.com/klauspost/compress/s2"

	"github.com/rafthost/raft-host/shard"
)

// A listQuery asks a host for the statuses of its replicas. It is the gob of only, and from
// level 2 one more byte. The reply is the gob of a list of statuses. From level 2 it is an
// S2 stream of many such lists, so that a million statuses fit in one call.
type listQuery struct {
	// only, unless empty, leaves out the other shards.
	only       []shard.ID
	compressed bool
}

const (
	statusesPerList      = 4096
	compressedBlockBytes = 64 << 10
)

func (q listQuery) encode() ([]byte, error) {
	var b bytes.Buffer
	err := gob.NewEncoder(&b).Encode(q.only)
	if q.compressed {
		b.WriteByte(1)
	}
	return b.Bytes(), err
}

func decodeListQuery(request []byte) (q listQuery, err error) {
	in := bytes.NewReader(request)
	err = gob.NewDecoder(in).Decode(&q.only)
	q.compressed = in.Len() > 0
	return q, err
}

func (q listQuery) encodeReply(statuses []shard.Status) ([]byte, error) {
	var b bytes.Buffer
	if !q.compressed {
		err := gob.NewEncoder(&b).Encode(statuses)
		return b.Bytes(), err
	}
	stream := s2.NewWriter(&b, s2.WriterConcurrency(1), s2.WriterBlockSize(compressedBlockBytes))
	encoder := gob.NewEncoder(stream)
	for list := range slices.Chunk(statuses, statusesPerList) {
		if err := encoder.Encode(list); err != nil {
			return nil, err
		}
	}
	err := stream.Close()
	return b.Bytes(), err
}

func (q listQuery) decodeReply(reply []byte) (statuses []shard.Status, _ error) {
	var in io.Reader = bytes.NewReader(reply)
	if q.compressed {
		in = s2.NewReader(in, s2.ReaderMaxBlockSize(compressedBlockBytes))
	}
	for decoder := gob.NewDecoder(in); ; {
		var list []shard.Status
		if err := decoder.Decode(&list); errors.Is(err, io.EOF) {
			return statuses, nil
		} else if err != nil {
			return nil, err
		}
		statuses = append(statuses, list...)
	}
}
