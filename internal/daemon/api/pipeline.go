package api

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/operator/access"
	"github.com/rafthost/raft-host/kv"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
	"github.com/rafthost/raft-host/shard"
)

const (
	// responseBytes bounds a response, unless it has only one reply.
	responseBytes = 1 << 20
	// queuedAnswers is how many lists of answers wait to be sent before calls wait too.
	queuedAnswers = 256
	// maxCallTimeout bounds how long a pipelined call holds its memory.
	maxCallTimeout = time.Minute
	// errorBytes is about the size of a reply that is an error.
	errorBytes = 256
	// scanBytes is charged for a scan while it builds its page.
	scanBytes = ops.MaxPageBytes
)

// A pipeline is one stream of calls. A message's calls are awaited by one
// goroutine for each shard, so a stuck shard delays no other.
type pipeline struct {
	*kvService
	answers chan []answer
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
		return errUnmetered
	}
	meter.rest()
	if err := stream.Send(s.greeting()); err != nil {
		return err
	}
	defer context.AfterFunc(s.life, meter.stopReading)()

	p := &pipeline{kvService: s, answers: make(chan []answer, queuedAnswers)}
	var sender sync.WaitGroup
	sender.Go(func() { p.send(stream) })
	req, err := stream.Receive()
	for ; err == nil; req, err = stream.Receive() {
		meter.rest()
		p.startBatch(ctx, req)
	}
	p.calls.Wait()
	close(p.answers)
	sender.Wait()
	switch {
	case s.life.Err() != nil:
		return failure(fmt.Errorf("%w: the host is stopping", apiconv.ErrUnavailable))
	case errors.Is(err, io.EOF):
		return nil
	}
	return err
}

// greeting is a pipeline's first response.
func (s *kvService) greeting() *pb.PipelineResponse {
	h := s.cluster.Host()
	res := &pb.PipelineResponse{Cluster: h.ClusterID(), Host: uint64(h.ID()), RoutesVersion: s.keys.Map().Version()}
	for _, member := range h.Members() {
		if member.Removed {
			res.RemovedHosts = append(res.RemovedHosts, uint64(member.ID))
		}
	}
	return res
}

// A lane is the transactions of one message that end at about the same time.
type lane struct {
	shard       shard.ID
	writes      bool
	consistency ops.Consistency
}

// A started transaction is one that the store has.
type started struct {
	tag     uint64
	pending *kv.Pending
	charged int
}

func (p *pipeline) startBatch(ctx context.Context, req *pb.PipelineRequest) {
	mayRead, mayWrite := require(ctx, access.Read), require(ctx, access.Write)
	timeout := cmp.Or(time.Duration(req.GetTimeoutMillis())*time.Millisecond, defaultTimeout)
	ctx, cancel := context.WithTimeout(ctx, min(timeout, maxCallTimeout))
	var open atomic.Int64
	open.Store(1)
	release := func() {
		if open.Add(-1) == 0 {
			cancel()
		}
	}
	defer release()
	await := func(work func() []answer) {
		open.Add(1)
		p.calls.Go(func() {
			answers := work()
			release()
			p.answers <- answers
		})
	}

	refusal := cmp.Or(mayRead, checkOwnFields(req.ProtoReflect()))
	lanes := map[lane][]started{}
	var refused []answer
	for _, call := range req.GetCalls() {
		ctx, err := p.adopt(ctx, call.GetTraceparent(), call.GetTracestate()), cmp.Or(refusal, checkCall(call))
		switch {
		case err != nil:
		case call.GetTxn() != nil:
			err = p.startTxn(ctx, call, mayWrite, lanes)
		case call.GetRequest() == nil:
			err = fmt.Errorf("%w: the call has no request that this host knows", ops.ErrInvalid)
		case !p.budget.Take(scanBytes):
			err = errOverBudget
		default:
			await(func() []answer {
				reply := p.listing(ctx, call)
				return []answer{p.hold(reply, proto.Size(reply), scanBytes, false)}
			})
		}
		if err != nil {
			refused = append(refused, answer{reply: errorReply(call.GetTag(), apiconv.ErrorToProto(err)), bytes: errorBytes})
		}
	}
	for lane, txns := range lanes {
		await(func() []answer {
			answers, held := make([]answer, 0, len(txns)), 0
			for i, txn := range txns {
				outcome, err := txn.pending.Wait()
				reply, bytes := p.txnReply(txn.tag, outcome, err)
				answers, txns[i].pending = append(answers, p.hold(reply, bytes, txn.charged, lane.writes)), nil
				if held += bytes; held >= responseBytes && i+1 < len(txns) {
					p.answers <- answers
					answers, held = nil, 0
				}
			}
			return answers
		})
	}
	// Refusals are not charged. Blocking on them, a few at a time, stops a
	// client that does not read from sending more.
	for few := range slices.Chunk(refused, 16) {
		p.answers <- few
	}
}

func (p *pipeline) startTxn(ctx context.Context, call *pb.Call, mayWrite error, lanes map[lane][]started) error {
	txn := apiconv.TxnFromProto(call.GetTxn())
	at, charged := lane{writes: txn.Writes(), consistency: txn.Consistency}, callBytes+apiconv.TxnBytes(&txn)
	if at.writes && mayWrite != nil {
		return mayWrite
	}
	if err := p.identify(&txn, call.GetTxn().GetId()); err != nil {
		return err
	}
	slot, err := txn.Check()
	if err != nil {
		return err
	}
	if !p.budget.Take(charged) {
		return errOverBudget
	}
	at.shard = p.keys.Map().Find(ops.SlotKey(slot)).Shard
	lanes[at] = append(lanes[at], started{call.GetTag(), p.store.Submit(ctx, txn), charged})
	return nil
}

func (p *pipeline) txnReply(tag uint64, outcome ops.Outcome, err error) (reply *pb.Reply, bytes int) {
	if err != nil {
		reply, bytes = errorReply(tag, txnError(outcome, err)), errorBytes
	} else {
		reply = &pb.Reply{Tag: tag, Response: &pb.Reply_Txn{Txn: apiconv.OutcomeToProto(outcome)}}
	}
	reply.Leader = uint64(p.leaders.Of(outcome.Shard))
	const partBytes = 64
	return reply, bytes + partBytes*(1+len(outcome.Results)) + valueBytes(outcome)
}

func (p *pipeline) listing(ctx context.Context, call *pb.Call) *pb.Reply {
	var page pb.Reply_Scan
	var count pb.Reply_Count
	var err error
	reply := &pb.Reply{Tag: call.GetTag(), Response: &page}
	switch req := call.GetRequest().(type) {
	case *pb.Call_Scan:
		page.Scan, err = p.scan(ctx, req.Scan)
	case *pb.Call_ScanRange:
		page.Scan, err = p.scan(ctx, req.ScanRange)
	case *pb.Call_Count:
		reply.Response = &count
		count.Count, err = p.count(ctx, req.Count)
	default:
		reply.Response = &pb.Reply_Routes{Routes: p.routes(call.GetRoutes())}
	}
	if err != nil {
		return errorReply(call.GetTag(), apiconv.ErrorToProto(err))
	}
	return reply
}

// hold charges for a reply until it is sent, or replaces one that is too large
// to hold now.
func (p *pipeline) hold(reply *pb.Reply, bytes, charged int, wrote bool) answer {
	if more := bytes - charged; more > 0 && p.budget.Take(more) {
		charged += more
	} else if more > 0 {
		err := errOverBudget
		if wrote {
			err = fmt.Errorf("%w: %w", shard.ErrOutcomeUnknown, err)
		}
		reply, bytes = errorReply(reply.GetTag(), apiconv.ErrorToProto(err)), errorBytes
	}
	return answer{reply, bytes, charged}
}

func errorReply(tag uint64, e *pb.Error) *pb.Reply {
	return &pb.Reply{Tag: tag, Response: &pb.Reply_Error{Error: e}}
}

// send puts whatever replies are ready into each response. After the stream
// breaks it goes on, so that every call ends and gives back its memory.
func (p *pipeline) send(stream rpc.KVServicePipelineServerStream) {
	var res pb.PipelineResponse
	var broken error
	bytes, charged := 0, 0
	flush := func() {
		if broken == nil {
			res.RoutesVersion = p.keys.Map().Version()
			broken = stream.Send(&res)
		}
		p.budget.Add(-charged)
		clear(res.Replies)
		res.Replies, bytes, charged = res.Replies[:0], 0, 0
	}
	for answers := range p.answers {
		for _, a := range answers {
			if bytes > 0 && bytes+a.bytes > responseBytes {
				flush()
			}
			res.Replies, bytes, charged = append(res.Replies, a.reply), bytes+a.bytes, charged+a.charged
		}
		if len(p.answers) == 0 {
			runtime.Gosched() // so that lanes that ended together share a response
		}
		if len(p.answers) == 0 {
			flush()
		}
	}
}
