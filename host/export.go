package host

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/core/codec"
	"github.com/rafthost/raft-host/internal/core/replica"
	"github.com/rafthost/raft-host/internal/core/wire"
	"github.com/rafthost/raft-host/shard"
)

const (
	exportCall     = "host/export"
	exportPartCall = "host/export-part"
)

// Export writes the shard's snapshot as a checksummed stream for [Host.Import], while the
// shard goes on serving. The snapshot includes every write acknowledged before the call.
// It comes from this host's replica if that is up to date, and otherwise from the leader.
//
// After an error, what was written is no export and Import refuses it, so begin again
// with an empty writer. Export needs level 2.
func (s Shard) Export(ctx context.Context, w io.Writer) error {
	c := s.host.copies
	if err := c.begin(ctx, c.exports, "exporting"); err != nil {
		return err
	}
	defer c.exports.Release(1)
	read, err := s.do(ctx, codec.OpReadIndex, nil, nil)
	if err != nil {
		return err
	}
	var last error
	err = s.host.poll(ctx, func() (bool, error) {
		if begun, err := c.exportFrom(ctx, s.host.ID(), s.id, read.Index(), w); begun {
			return true, err
		}
		status, err := s.Status(ctx)
		if err != nil {
			return true, err
		}
		var begun bool
		if begun, last = c.exportFrom(ctx, status.Host, s.id, read.Index(), w); begun {
			return true, last
		}
		return false, nil
	})
	if err != nil && last != nil && !errors.Is(err, last) {
		err = fmt.Errorf("%w, after: %w", err, last)
	}
	if err != nil {
		return fmt.Errorf("exporting shard %d: %w", s.id, err)
	}
	return nil
}

// exportFrom copies one host's export to w. It reports whether it has used w.
func (c *copies) exportFrom(ctx context.Context, from shard.HostID, id shard.ID, index uint64, w io.Writer) (begun bool, err error) {
	token := rand.Uint64()
	request, err := proto.Marshal(&wire.ExportRequest{Shard: uint64(id), Index: index, Token: token})
	if err != nil {
		return false, err
	}
	return c.receive(ctx, from, exportCall, request, token, w)
}

// receive makes a call whose handler sends an export to the token, and copies that to w.
func (c *copies) receive(ctx context.Context, from shard.HostID, call string, request []byte, token uint64, w io.Writer) (begun bool, err error) {
	// The pipe keeps w on the caller's goroutine.
	parts, sink := io.Pipe()
	c.mu.Lock()
	c.sinks[token] = sink
	c.mu.Unlock()
	var wg sync.WaitGroup
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		cancel()
		_ = parts.Close() // it never fails
		wg.Wait()
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.sinks, token)
	}()
	wg.Go(func() {
		end, err := c.host.callWhileLive(ctx, from, call, request)
		if err == nil {
			_, err = sink.Write(end)
		}
		sink.CloseWithError(err)
	})
	out := &usedWriter{w: w}
	_, err = io.Copy(out, parts)
	return out.used, err
}

type usedWriter struct {
	w    io.Writer
	used bool
}

func (u *usedWriter) Write(p []byte) (int, error) {
	u.used = true
	return u.w.Write(p)
}

// serveExport sends an export in parts, of which the last is its reply.
func (c *copies) serveExport(ctx context.Context, from shard.HostID, request []byte) ([]byte, error) {
	var q wire.ExportRequest
	if err := proto.Unmarshal(request, &q); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	taken := make(chan replica.Export)
	take := func(e replica.Export) bool {
		select {
		case taken <- e:
			return true
		case <-ctx.Done():
			return false
		}
	}
	c.host.engine.VisitShard(shard.ID(q.GetShard()), func(r *replica.Replica, _ bool) {
		if r == nil || !r.Export(q.GetIndex(), take) {
			cancel(fmt.Errorf("host %s has no replica that is up to date and working", c.host.config.Name))
		}
	})
	select {
	case e := <-taken:
		out := &partWriter{ctx: ctx, copies: c, to: from, part: wire.ExportPart{Token: q.GetToken()}}
		err := e.Send(ctx, out)
		return out.part.GetData(), err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// A partWriter sends each part that it has filled.
type partWriter struct {
	ctx    context.Context
	copies *copies
	to     shard.HostID
	part   wire.ExportPart
}

func (w *partWriter) Write(p []byte) (int, error) {
	if len(w.part.Data)+len(p) > partBytes {
		request, err := proto.Marshal(&w.part)
		if err == nil {
			err = w.copies.pace(w.ctx, w.to, min(len(w.part.Data), partBytes))
		}
		if err == nil {
			_, err = w.copies.host.callWhileLive(w.ctx, w.to, exportPartCall, request)
		}
		if err != nil {
			return 0, err
		}
		w.part.Data = w.part.Data[:0]
	}
	w.part.Data = append(w.part.Data, p...)
	return len(p), nil
}

func (c *copies) servePart(ctx context.Context, _ shard.HostID, request []byte) ([]byte, error) {
	var part wire.ExportPart
	if err := proto.Unmarshal(request, &part); err != nil {
		return nil, err
	}
	c.mu.Lock()
	sink := c.sinks[part.GetToken()]
	c.mu.Unlock()
	if sink == nil {
		return nil, errors.New("the export was given up")
	}
	// A host that closes must not wait for a caller whose writer is blocked.
	defer context.AfterFunc(ctx, func() { sink.CloseWithError(errors.New("the export's sender has gone")) })()
	_, err := sink.Write(part.GetData())
	return nil, err
}
