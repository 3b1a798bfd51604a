package client

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"connectrpc.com/connect/v2"

	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
	"github.com/rafthost/raft-host/shard"
)

const (
	// maxUnreadBytes bounds what waits for one watch's reader. Past it the watch is cancelled
	// on its host, and started again from its cursor once the reader has caught up.
	maxUnreadBytes = 4 << 20
	// updateBytes is about what an update takes beside its events.
	updateBytes = 192
	// startsPerMessage keeps a message within its limit, whatever the keys and the cursors.
	startsPerMessage = 32
)

var errUnread = errors.New("the watch was not read")

// A watchLink is the stream that carries all of a client's watches on one host.
type watchLink struct {
	wake runq.Signal

	mu      sync.Mutex
	lastID  uint64
	inboxes map[uint64]*inbox
	starts  []*pb.WatchManyRequest_Start
	cancels []uint64
	err     error
}

// An inbox holds the updates of one watch on one link, whose lock guards it.
type inbox struct {
	link    *watchLink
	id      uint64
	signal  runq.Signal
	updates runq.FIFO[*pb.WatchManyResponse_Update]
	bytes   int
	// err follows the updates.
	err error
}

// watchLinkTo returns the stream to an address, which it opens unless that is open.
func (ls *links) watchLinkTo(addr string) (*watchLink, error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.life.Err() != nil {
		return nil, ErrClosed
	}
	if l := ls.watchLinks[addr]; l != nil {
		return l, nil
	}
	l := &watchLink{wake: runq.NewSignal(), inboxes: map[uint64]*inbox{}}
	ls.watchLinks[addr] = l
	ls.work.Go(func() {
		err := l.run(ls.life, ls.pool.Client(addr))
		ls.mu.Lock()
		delete(ls.watchLinks, addr)
		ls.mu.Unlock()
		if c, ok := errors.AsType[*connect.Error](err); ok && c.Code() == connect.CodeUnimplemented {
			l.fail(fmt.Errorf("%s is too old to watch keys: %w", addr, shard.ErrNeedsUpgrade))
		} else {
			l.fail(apiconv.FromConnect(addr, err))
		}
	})
	return l, nil
}

func (l *watchLink) start(request *pb.WatchRequest, signal runq.Signal) *inbox {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lastID++
	in := &inbox{link: l, id: l.lastID, signal: signal, err: l.err}
	if l.err == nil {
		l.inboxes[in.id], l.starts = in, append(l.starts, &pb.WatchManyRequest_Start{Id: in.id, Watch: request})
		l.wake.Notify()
	}
	return in
}

// next returns neither an update nor an error if the reader must wait for the signal.
func (in *inbox) next() (*pb.WatchManyResponse_Update, error) {
	in.link.mu.Lock()
	defer in.link.mu.Unlock()
	if in.updates.Len() == 0 {
		return nil, in.err
	}
	u := in.updates.Pop()
	in.bytes -= updateBytes + len(u.GetEvents())
	return u, nil
}

func (in *inbox) cancel() {
	in.link.mu.Lock()
	defer in.link.mu.Unlock()
	in.link.end(in, errWatchClosed)
}

func (l *watchLink) end(in *inbox, err error) {
	if in.err == nil {
		delete(l.inboxes, in.id)
		in.err, l.cancels = err, append(l.cancels, in.id)
		in.signal.Notify()
		l.wake.Notify()
	}
}

func (l *watchLink) run(ctx context.Context, c *connect.Client) error {
	return runStream(ctx, rafthostv1connect.NewWatchServiceClient(c).WatchMany, l.wake, l.flush, func(res *pb.WatchManyResponse) error {
		l.deliver(res.GetUpdates())
		return nil
	})
}

func (l *watchLink) flush(stream rafthostv1connect.WatchServiceWatchManyClientStream) error {
	for req := l.nextRequest(); req != nil; req = l.nextRequest() {
		if err := stream.Send(req); err != nil {
			return err
		}
	}
	return nil
}

// nextRequest holds the cancellations back until the watches that they name have been started.
func (l *watchLink) nextRequest() *pb.WatchManyRequest {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.starts) > startsPerMessage {
		req := &pb.WatchManyRequest{Start: l.starts[:startsPerMessage]}
		l.starts = l.starts[startsPerMessage:]
		return req
	} else if len(l.starts)+len(l.cancels) == 0 {
		return nil
	}
	req := &pb.WatchManyRequest{Start: l.starts, Cancel: l.cancels}
	l.starts, l.cancels = nil, nil
	return req
}

func (l *watchLink) deliver(updates []*pb.WatchManyResponse_Update) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, u := range updates {
		if same := int(u.GetSameEvents()); same > i {
			u.Error = &pb.Error{Message: "the host's update refers to a later one"}
		} else if same > 0 {
			u.Events = updates[same-1].GetEvents()
		}
		switch in := l.inboxes[u.GetId()]; {
		case in == nil:
		case u.GetError() != nil:
			l.end(in, apiconv.RemoteError{Proto: u.GetError()})
		case in.bytes > maxUnreadBytes:
			l.end(in, errUnread)
		default:
			in.updates.Push(u)
			if in.bytes += updateBytes + len(u.GetEvents()); in.updates.Len() == 1 {
				in.signal.Notify()
			}
		}
	}
}

func (l *watchLink) fail(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.err = err
	for _, in := range l.inboxes {
		l.end(in, err)
	}
}
