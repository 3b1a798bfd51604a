package remote

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

// Dumps is the dumps of all the store's shards as of one instant, in the order of their slots. Read
// gives the present one.
type Dumps struct {
	// Shard and Index are those of the dump that was last read to its end.
	Shard, Index uint64
	// Held is for how long writes were held up, once there is such a dump.
	Held time.Duration

	addr    string
	receive func() (*pb.DumpResponse, error)
	close   func()
	data    []byte
	ended   bool
}

// OpenDumps asks a host for them, and gives up if that is silent for a time. They must be closed.
func OpenDumps(ctx context.Context, p *Pool, addr string, patience time.Duration) (*Dumps, error) {
	ctx, cancel := context.WithCancel(ctx)
	silence := time.AfterFunc(patience, cancel)
	stream, err := rpc.NewBackupServiceClient(p.Client(addr)).Dump(ctx, &pb.DumpRequest{All: true})
	explain := func(err error, timedOut bool) error {
		if timedOut {
			return fmt.Errorf("%s sent nothing for %v; a shard may have no quorum", addr, patience)
		}
		return apiconv.FromConnect(addr, err)
	}
	if timedOut := !silence.Stop(); err != nil {
		cancel()
		return nil, explain(err, timedOut)
	}
	return &Dumps{addr: addr, ended: true, close: func() { cancel(); _ = stream.Close() }, receive: func() (*pb.DumpResponse, error) {
		silence.Reset(patience)
		res, err := stream.Receive()
		if timedOut := !silence.Stop(); err != nil && (timedOut || !errors.Is(err, io.EOF)) {
			return nil, explain(err, timedOut)
		}
		return res, err
	}}, nil
}

// Next turns to the next dump, once the last has been read. After them all it returns io.EOF.
func (d *Dumps) Next() error {
	res, err := d.receive()
	if err == nil {
		d.take(res)
	}
	return err
}

func (d *Dumps) take(res *pb.DumpResponse) {
	if d.data, d.ended = res.GetData(), res.GetIndex() != 0; d.ended {
		d.Shard, d.Index, d.Held = res.GetShard(), res.GetIndex(), time.Duration(res.GetHeldMicros())*time.Microsecond
	}
}

func (d *Dumps) Read(p []byte) (int, error) {
	for len(d.data) == 0 {
		if d.ended {
			return 0, io.EOF
		}
		if err := d.Next(); errors.Is(err, io.EOF) {
			return 0, fmt.Errorf("%s cut a dump short", d.addr)
		} else if err != nil {
			return 0, err
		}
	}
	n := copy(p, d.data)
	d.data = d.data[n:]
	return n, nil
}

// Close ends the call.
func (d *Dumps) Close() { d.close() }
