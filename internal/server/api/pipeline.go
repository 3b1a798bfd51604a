package api

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/apiconv"
	"github.com/rafthost/raft-host/internal/server/access"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
	"github.com/rafthost/raft-host/shard"
)

const (
	// responseBytes is the size past which a response takes no more replies.
	responseBytes = 1 << 20
	// queuedReplies is how many replies wait to be sent before calls wait too.
	queuedReplies = 1024
	// maxCallTimeout bounds how long a pipelined call holds its memory.
	maxCallTimeout = time.Minute
	// scanBytes is charged for a scan while it builds its page.
	scanBytes = ops.MaxPageBytes
)

// A pipeline is one stream of calls. Each waits for its shard on a goroutine of
// its own, so a stuck shard delays no other.
type pipeline struct {
	*kvService
	replies chan answer
	calls   sync.WaitGroup
}

// An answer is a reply, its size, and what it holds of the budget.
type answer struct {
	reply          *pb.Reply
	bytes, charged int
}

func (s *kvService) Pipeline(ctx context.Context, stream rpc.KVServicePipelineServerStream) error {
	meter, ok := ctx.Value(meterKey{}).(*meter)
	if !ok {
		return errors.New("a pipeline needs a metered route")
	}
	meter.rest()
	h := s.cluster.Host()
	if err := stream.Send(&pb.PipelineResponse{Cluster: h.ClusterID(), Host: uint64(h.ID()), RoutesVersion: s.keys.Map().Version()}); err != nil {
		return err
	}
	defer context.AfterFunc(s.life, meter.stopReading)()

	p := &pipeline{kvService: s, replies: make(chan answer, queuedReplies)}
	var sender sync.WaitGroup
	sender.Go(func() { p.send(stream) })
	req, err := stream.Receive()
	for ; err == nil; req, err = stream.Receive() {
		meter.rest()
		p.startBatch(ctx, req)
	}
	p.calls.Wait()
	close(p.replies)
	sender.Wait()
	switch {
	case s.life.Err() != nil:
		return failure(fmt.Errorf("%w: the host is stopping", apiconv.ErrUnavailable))
	case errors.Is(err, io.EOF):
		return nil
	}
	return err
}

func (p *pipeline) startBatch(ctx context.Context, req *pb.PipelineRequest) {
	if len(req.GetCalls()) == 0 {
		return
	}
	mayRead, mayWrite := require(ctx, access.Read), require(ctx, access.Write)
	timeout := cmp.Or(time.Duration(req.GetTimeoutMillis())*time.Millisecond, defaultTimeout)
	ctx, cancel := context.WithTimeout(ctx, min(timeout, maxCallTimeout))
	var open atomic.Int64
	open.Store(int64(len(req.GetCalls())))
	p.calls.Add(1)
	done := func() {
		if open.Add(-1) == 0 {
			cancel()
			p.calls.Done()
		}
	}
	for _, call := range req.GetCalls() {
		err := mayRead
		if err == nil {
			err = p.start(ctx, call, mayWrite, done)
		}
		if err != nil {
			// Blocking here stops a client that does not read from sending more.
			p.replies <- answer{reply: errorReply(call.GetTag(), apiconv.ErrorToProto(err)), bytes: callBytes}
			done()
		}
	}
}

// start begins a call, which will answer and then call done, or refuses it.
func (p *pipeline) start(ctx context.Context, call *pb.Call, mayWrite error, done func()) error {
	tag := call.GetTag()
	switch req := call.GetRequest().(type) {
	case *pb.Call_Txn:
		txn := apiconv.TxnFromProto(req.Txn)
		writes, charged := txn.Writes(), callBytes+apiconv.TxnBytes(&txn)
		if writes && mayWrite != nil {
			return mayWrite
		}
		if err := p.identify(&txn, req.Txn.GetId()); err != nil {
			return err
		}
		if !p.budget.take(charged) {
			return errOverBudget
		}
		pending := p.store.Submit(ctx, txn)
		go func() {
			defer done()
			outcome, err := pending.Wait()
			reply, bytes := p.txnReply(tag, outcome, err)
			p.answer(reply, bytes, charged, writes)
		}()
	case *pb.Call_Scan, *pb.Call_Routes:
		if !p.budget.take(scanBytes) {
			return errOverBudget
		}
		go func() {
			defer done()
			reply := p.listing(ctx, call)
			p.answer(reply, proto.Size(reply), scanBytes, false)
		}()
	default:
		return fmt.Errorf("%w: the call has no request that this host knows", ops.ErrInvalid)
	}
	return nil
}

func (p *pipeline) txnReply(tag uint64, outcome ops.Outcome, err error) (reply *pb.Reply, bytes int) {
	if err != nil {
		reply = errorReply(tag, txnError(outcome, err))
	} else {
		reply = &pb.Reply{Tag: tag, Response: &pb.Reply_Txn{Txn: apiconv.OutcomeToProto(outcome)}}
	}
	reply.Leader = p.leaders.of(outcome.Shard)
	const partBytes = 64
	for i := range outcome.Results {
		bytes += partBytes + len(outcome.Results[i].Value)
	}
	return reply, partBytes + bytes
}

func (p *pipeline) listing(ctx context.Context, call *pb.Call) *pb.Reply {
	if call.GetScan() == nil {
		return &pb.Reply{Tag: call.GetTag(), Response: &pb.Reply_Routes{Routes: p.routes(call.GetRoutes())}}
	}
	page, err := p.store.Scan(ctx, apiconv.ScanFromProto(call.GetScan()))
	if err != nil {
		return errorReply(call.GetTag(), apiconv.ErrorToProto(err))
	}
	return &pb.Reply{Tag: call.GetTag(), Response: &pb.Reply_Scan{Scan: apiconv.PageToProto(page)}}
}

// answer queues a reply, or drops one that is too large to hold now.
func (p *pipeline) answer(reply *pb.Reply, bytes, charged int, wrote bool) {
	if more := bytes - charged; more > 0 && p.budget.take(more) {
		charged += more
	} else if more > 0 {
		err := errOverBudget
		if wrote {
			err = fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, err)
		}
		reply, bytes = errorReply(reply.GetTag(), apiconv.ErrorToProto(err)), callBytes
	}
	p.replies <- answer{reply, bytes, charged}
}

func errorReply(tag uint64, e *pb.Error) *pb.Reply {
	return &pb.Reply{Tag: tag, Response: &pb.Reply_Error{Error: e}}
}

// send puts whatever replies are ready into each response. After the stream
// breaks it goes on, so that every call ends and gives back its memory.
func (p *pipeline) send(stream rpc.KVServicePipelineServerStream) {
	var res pb.PipelineResponse
	var broken error
	for a := range p.replies {
		// Calls that ended together get to queue their replies.
		runtime.Gosched()
		res.Replies = append(res.Replies, a.reply)
		bytes, charged := a.bytes, a.charged
		for bytes < responseBytes && len(p.replies) > 0 {
			a = <-p.replies
			res.Replies, bytes, charged = append(res.Replies, a.reply), bytes+a.bytes, charged+a.charged
		}
		if broken == nil {
			res.RoutesVersion = p.keys.Map().Version()
			broken = stream.Send(&res)
		}
		p.budget.give(charged)
		clear(res.Replies)
		res.Replies = res.Replies[:0]
	}
}
