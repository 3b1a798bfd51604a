package client

import (
	"context"
	"runtime"
	"sync"
	"time"

	"connectrpc.com/connect/v2"

	"github.com/rafthost/raft-host/internal/base/runq"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	"github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
	"github.com/rafthost/raft-host/shard"
)

const (
	// batchBytes bounds a message that holds more than one call.
	batchBytes = 1 << 20
	// greetingTimeout is how long a host may take to open a pipeline.
	greetingTimeout = 5 * time.Second
)

// A link is one pipeline to one host. Whatever queues up while a message is
// being sent goes into the next, and replies come back in any order.
type link struct {
	addr    string
	cluster uint64
	host    shard.HostID
	wake    runq.Signal

	mu      sync.Mutex
	lastTag uint64
	queue   []*exchange
	open    map[uint64]*exchange // queued or sent, and still awaited
	err     error
}

// An exchange is one call and its reply.
type exchange struct {
	call           *pb.Call // nil once sent or abandoned
	bytes          int
	attemptTimeout time.Duration
	sent           bool
	reply          chan *pb.Reply // closed if the link breaks
}

// exchanges holds only those that were answered, to which no link still refers.
var exchanges = sync.Pool{New: func() any { return &exchange{reply: make(chan *pb.Reply, 1)} }}

func newLink() *link {
	return &link{wake: runq.NewSignal(), open: map[uint64]*exchange{}}
}

func (l *link) ask(ctx context.Context, call *pb.Call, bytes int, attemptTimeout time.Duration) (reply *pb.Reply, sent bool, err error) {
	if err := ctx.Err(); err != nil {
		return nil, false, err
	}
	e, _ := exchanges.Get().(*exchange)
	*e = exchange{call: call, bytes: bytes, attemptTimeout: attemptTimeout, reply: e.reply}
	l.mu.Lock()
	if l.err != nil {
		defer l.mu.Unlock()
		return nil, false, l.err
	}
	l.lastTag++
	call.Tag = l.lastTag
	l.open[call.GetTag()], l.queue = e, append(l.queue, e)
	first := len(l.queue) == 1
	l.mu.Unlock()
	if first {
		l.wake.Notify()
	}

	select {
	case reply = <-e.reply:
		if reply != nil {
			exchanges.Put(e)
			return reply, true, nil
		}
	case <-ctx.Done():
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.open, call.GetTag())
	e.call = nil
	if err = ctx.Err(); err == nil {
		err = l.err
	}
	return nil, e.sent, err
}

// run carries calls until the stream breaks or heard, which sees every
// response first, returns an error.
func (l *link) run(ctx context.Context, c *connect.Client, heard func(*pb.PipelineResponse) error) error {
	return runStream(ctx, rafthostv1connect.NewKVServiceClient(c).Pipeline, l.wake, l.flush, func(res *pb.PipelineResponse) error {
		err := heard(res)
		if err == nil {
			l.deliver(res.GetReplies())
		}
		return err
	})
}

func (l *link) flush(stream rafthostv1connect.KVServicePipelineClientStream) error {
	for {
		// Callers that are about to run get into this message, at no cost when
		// there are none.
		runtime.Gosched()
		req := l.nextBatch()
		if req == nil {
			return nil
		}
		if err := stream.Send(req); err != nil {
			return err
		}
	}
}

// nextBatch takes calls with equal timeouts from the queue's head, or returns nil.
func (l *link) nextBatch() *pb.PipelineRequest {
	l.mu.Lock()
	defer l.mu.Unlock()
	calls := make([]*pb.Call, 0, min(len(l.queue), 1024))
	var attemptTimeout time.Duration
	taken, bytes := 0, 0
	for _, e := range l.queue {
		if e.call != nil {
			if bytes += e.bytes; len(calls) > 0 && (bytes > batchBytes || e.attemptTimeout != attemptTimeout) {
				break
			}
			calls, attemptTimeout = append(calls, e.call), e.attemptTimeout
			e.call, e.sent = nil, true
		}
		taken++
	}
	rest := copy(l.queue, l.queue[taken:])
	clear(l.queue[rest:])
	l.queue = l.queue[:rest]
	if len(calls) == 0 {
		return nil
	}
	return &pb.PipelineRequest{Calls: calls, TimeoutMillis: uint32(attemptTimeout.Milliseconds())}
}

func (l *link) deliver(replies []*pb.Reply) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, reply := range replies {
		if e := l.open[reply.GetTag()]; e != nil && e.sent {
			delete(l.open, reply.GetTag())
			e.reply <- reply
		}
	}
}

// fail ends every exchange, and refuses new ones.
func (l *link) fail(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range l.open {
		close(e.reply)
	}
	l.err, l.open, l.queue = err, nil, nil
}
