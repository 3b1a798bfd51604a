package api

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/daemon/admission"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
)

const (
	// tokenInterval is how often a watch with nothing to send looks whether its token still holds.
	tokenInterval = time.Second
	// keepAliveInterval is how long a stream of one watch is silent, so that proxies keep it open.
	keepAliveInterval = 15 * time.Second
	// A watch is charged watchBytes, and watchedShardBytes for each shard that it follows.
	watchBytes, watchedShardBytes = 1 << 10, 256
	// eventBytes is charged for an event that waits to be sent, beside its key and value.
	eventBytes = 128
)

// whileAllowed returns a context that also ends, with the cause, when allowed returns an
// error or the host stops.
func (s *kvService) whileAllowed(ctx context.Context, allowed func() error) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stopWatchingHost := context.AfterFunc(s.life, func() { cancel(fmt.Errorf("%w: the host is stopping", apiconv.ErrUnavailable)) })
	var check func()
	check = func() {
		if ctx.Err() != nil {
			return
		} else if err := allowed(); err != nil {
			cancel(err)
		} else {
			time.AfterFunc(tokenInterval, check)
		}
	}
	check()
	return ctx, func() { stopWatchingHost(); cancel(nil) }
}

// watchCost is the memory that a watch holds while it is idle.
func (s *kvService) watchCost(r *ops.WatchRequest) int {
	shards := 1
	if !r.Exact && ops.Tag(r.Key) == nil {
		shards = len(s.keys.Map().Ranges("", ""))
	}
	const cursorBytesPerShard = 8 // at least
	return watchBytes + 4*len(r.Key) + max(shards, len(r.After)/cursorBytesPerShard-4)*watchedShardBytes
}

// startWatch has a watch that lists keys take its turn among the scans.
func (s *kvService) startWatch(ctx context.Context, r ops.WatchRequest, wake func()) (w *kv.Watch, err error) {
	if err := mayWatch(ctx, r.Key); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, apiconv.DefaultTimeout)
	defer cancel()
	start := func() error {
		w, err = s.store.WatchWithWake(ctx, r, wake)
		return err
	}
	if r.Initial && !r.Exact {
		err = clientOf(ctx).List(ctx, start)
	} else {
		err = start()
	}
	return w, err
}

func sizeOfChanges(c *ops.Changes) (bytes int) {
	for i := range c.Events {
		bytes += eventBytes + len(c.Events[i].Key) + len(c.Events[i].Value)
	}
	return bytes
}

// serveWatch runs one watch until an error. It calls send with no changes when the watch has
// begun, and whenever it has been silent for long.
func (s *kvService) serveWatch(ctx context.Context, r ops.WatchRequest, send func(*kv.Watch, *ops.Changes) error) error {
	if err := charge(ctx, s.watchCost(&r)); err != nil {
		return err
	}
	request := ctx
	ctx, stop := s.whileAllowed(ctx, func() error { return mayWatch(request, r.Key) })
	defer stop()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	w, err := s.startWatch(ctx, r, nil)
	if err != nil {
		return causeOr(ctx, err)
	}
	defer w.Close()
	for client, changes := clientOf(ctx), (ops.Changes{}); ; {
		// The changes, and their encoded copy, are held for as long as the client does not read.
		size := 2 * sizeOfChanges(&changes)
		if err := mayWatch(ctx, r.Key); err != nil {
			return err
		} else if !client.Take(size) {
			return admission.ErrNoMemory
		}
		err := send(w, &changes)
		if client.Give(size); err != nil {
			return err
		}
		if changes, err = nextChanges(ctx, w); err != nil {
			return causeOr(ctx, err)
		}
	}
}

// A changeSource is a [kv.Watch].
type changeSource interface {
	Next(ctx context.Context, buffer []ops.Event) (ops.Changes, error)
	Behind() bool
}

// nextChanges returns no changes after keepAliveInterval. A read from a shard that this cuts short
// is made again by the next call, so only one that takes the whole interval is an error.
func nextChanges(ctx context.Context, w changeSource) (ops.Changes, error) {
	waiting, cancel := context.WithTimeout(ctx, keepAliveInterval)
	defer cancel()
	readsFromStart := w.Behind()
	changes, err := w.Next(waiting, nil)
	if !errors.Is(err, context.DeadlineExceeded) || waiting.Err() == nil || ctx.Err() != nil || readsFromStart && w.Behind() {
		return changes, err
	}
	return ops.Changes{}, nil
}

func causeOr(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func (s *kvService) Watch(ctx context.Context, req *pb.WatchRequest, stream rpc.WatchServiceWatchServerStream) error {
	meter, ok := ctx.Value(meterKey{}).(*meter)
	if !ok {
		return errUnmetered
	}
	meter.rest()
	return apiconv.Failure(s.serveWatch(ctx, apiconv.WatchFromProto(req), func(w *kv.Watch, changes *ops.Changes) error {
		res := &pb.WatchResponse{Events: make([]*pb.Event, len(changes.Events)), Cursor: w.Cursor(), Synced: changes.Synced}
		for i := range changes.Events {
			res.Events[i] = apiconv.EventToProto(&changes.Events[i])
		}
		return stream.Send(res)
	}))
}
