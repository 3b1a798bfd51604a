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

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/admin"
	"github.com/rafthost/raft-host/internal/base/runq"
	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/daemon/admission"
	"github.com/rafthost/raft-host/internal/daemon/rights"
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
	// maxTurnWait bounds how long a whole message waits, since some of its shards may be stuck.
	maxTurnWait = 2 * time.Second
	// maxAcrossClaim bounds how long a transaction on several slots keeps its claim.
	maxAcrossClaim = time.Second
	// maxTurnCost is the most that several transactions may cost to be admitted together.
	maxTurnCost = 1 << 20
	// errorBytes is about the size of a reply that is an error.
	errorBytes = 256
	// listingCallBytes is charged for a scan or a count, and its goroutine, while it waits.
	listingCallBytes = streamBytes
)

// A pipeline is one stream of calls. A message's calls are awaited by one
// goroutine for each shard, so a stuck shard delays no other.
type pipeline struct {
	*kvService
	client  *admission.Client
	backlog backlog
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
	// Each call brings its own trace context, so the stream's is for none of them.
	ctx = trace.ContextWithSpanContext(ctx, trace.SpanContext{})
	meter.rest()
	if err := stream.Send(s.greeting()); err != nil {
		return err
	}
	defer context.AfterFunc(s.life, meter.stopReading)()

	p := &pipeline{kvService: s, client: meter.client, answers: make(chan []answer, queuedAnswers)}
	p.backlog.client, p.backlog.byShard = p.client, map[shard.ID]*runq.FIFO[waitingTxn]{}
	var sender sync.WaitGroup
	sender.Go(func() { p.send(stream) })
	err := p.receive(ctx, stream, meter)
	p.calls.Wait()
	close(p.answers)
	sender.Wait()
	switch {
	case s.life.Err() != nil:
		return apiconv.Failure(fmt.Errorf("%w: the host is stopping", apiconv.ErrUnavailable))
	case errors.Is(err, io.EOF):
		return nil
	}
	return err
}

// receive starts the calls of each message, until the stream ends.
func (p *pipeline) receive(ctx context.Context, stream rpc.KVServicePipelineServerStream, meter *meter) error {
	for {
		if err := meter.awaitMessage(); err != nil {
			return err
		}
		req, err := stream.Receive()
		if err != nil {
			return err
		}
		meter.reading.Stop()
		p.startBatch(ctx, req, meter.rest)
	}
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

// An accepted transaction is one whose memory is charged.
type accepted struct {
	tag    uint64
	writes bool
	claim  admission.Claim
	// replyBytes is charged too, once the claim has entered.
	charged, replyBytes int
	// pending is set once the store has it, and refusal if it never will.
	pending *kv.Pending
	refusal error
}

// A message is the calls that came together, and that share a deadline.
type message struct {
	*pipeline
	cancel context.CancelFunc
	// open counts what still needs the deadline's context.
	open  atomic.Int64
	lanes map[lane][]accepted
	// admitted is set if its transactions have had their turn together.
	admitted bool
}

func (m *message) release() {
	if m.open.Add(-1) == 0 {
		m.cancel()
	}
}

// await sends the answers of some work, which runs on a goroutine of its own.
func (m *message) await(work func() []answer) {
	m.open.Add(1)
	m.calls.Go(func() {
		answers := work()
		m.release()
		m.answers <- answers
	})
}

// startBatch calls release when the calls are about to be charged in place of their message.
func (p *pipeline) startBatch(ctx context.Context, req *pb.PipelineRequest, release func()) {
	caller := admin.CallerOf(ctx)
	timeout := cmp.Or(time.Duration(req.GetTimeoutMillis())*time.Millisecond, apiconv.DefaultTimeout)
	m := &message{pipeline: p, lanes: map[lane][]accepted{}}
	ctx, m.cancel = context.WithTimeout(ctx, min(timeout, maxCallTimeout))
	m.open.Store(1)
	defer m.release()

	refusal := cmp.Or(rights.Role(caller, "pipeline", admin.Read), apiconv.CheckOwnFields(req.ProtoReflect()))
	var turn []admission.Claim
	if refusal == nil && p.client.Contended() && p.backlog.isEmpty() {
		turn, refusal = p.awaitTurn(ctx, req)
		m.admitted = turn != nil
	}
	release()
	var refused []answer
	for _, call := range req.GetCalls() {
		ctx, err := p.adopt(ctx, call.GetTraceparent(), call.GetTracestate()), cmp.Or(refusal, apiconv.CheckCall(call))
		switch {
		case err != nil:
		case call.GetTxn() != nil:
			err = m.startTxn(ctx, call, caller)
		case call.GetRequest() == nil:
			err = fmt.Errorf("%w: the call has no request that this host knows", ops.ErrInvalid)
		case !p.client.Take(listingCallBytes):
			err = admission.ErrNoMemory
		default:
			m.await(func() []answer {
				reply := p.listing(ctx, call)
				return []answer{p.hold(reply, proto.Size(reply), listingCallBytes, false)}
			})
		}
		if err != nil {
			refused = append(refused, answer{reply: errorReply(call.GetTag(), apiconv.ErrorToProto(err)), bytes: errorBytes})
		}
	}
	if m.admitted {
		p.client.Leave(turn...)
	}
	for _, txns := range m.lanes {
		m.await(func() []answer { return m.collect(txns) })
	}
	// Refusals are not charged. Blocking on them, a few at a time, stops a
	// client that does not read from sending more.
	for few := range slices.Chunk(refused, 16) {
		p.answers <- few
	}
}

func (m *message) startTxn(ctx context.Context, call *pb.Call, caller admin.Caller) (err error) {
	txn := apiconv.TxnFromProto(call.GetTxn())
	a := accepted{tag: call.GetTag(), writes: txn.Writes(), charged: callBytes + apiconv.TxnBytes(&txn)}
	if err := m.authorize(caller, &txn, call.GetTxn().GetId()); err != nil {
		return err
	}
	if a.claim, a.replyBytes, err = m.claimOf(&txn); err != nil {
		return err
	}
	if !m.client.Take(a.charged) {
		return admission.ErrNoMemory
	}
	if m.admitted {
		m.client.EnterNow(a.claim)
	} else if !m.backlog.tryEnter(a.claim) {
		m.postpone(ctx, a, txn)
		return nil
	}
	if _, several, _ := txn.FirstSlot(); several { // it ends by itself, and would take a goroutine anyway
		m.await(func() []answer { return []answer{m.runAcross(ctx, a, txn)} })
		return nil
	}
	at := lane{a.claim.Shard, a.writes, txn.Consistency}
	m.lanes[at] = append(m.lanes[at], m.submit(ctx, a, txn))
	return nil
}

// postpone leaves a transaction in the backlog, and answers it by itself.
func (m *message) postpone(ctx context.Context, a accepted, txn ops.Txn) {
	m.open.Add(1)
	start := func(refusal error) {
		defer m.release()
		if a.refusal = refusal; refusal == nil {
			a = m.submit(ctx, a, txn)
		}
		m.await(func() []answer { return m.collect([]accepted{a}) })
	}
	if id := a.claim.Shard; m.backlog.add(waitingTxn{ctx, a.claim, time.Now(), start}) {
		m.calls.Go(func() { m.backlog.drain(id) })
	}
}

// chargeReply charges for the expected reply of a transaction whose claim has entered, or refuses it.
func (p *pipeline) chargeReply(a *accepted) bool {
	if a.replyBytes > 0 && !p.client.Take(a.replyBytes) {
		p.client.Leave(a.claim)
		a.refusal = admission.ErrNoMemory
		return false
	}
	a.charged += a.replyBytes
	return true
}

// submit gives the store a transaction whose claim has entered.
func (p *pipeline) submit(ctx context.Context, a accepted, txn ops.Txn) accepted {
	if p.chargeReply(&a) {
		a.pending = p.store.Submit(ctx, txn)
	}
	return a
}

// runAcross runs a transaction on several slots whose claim has entered.
func (p *pipeline) runAcross(ctx context.Context, a accepted, txn ops.Txn) answer {
	if !p.chargeReply(&a) {
		return p.answerTo(&a, ops.Outcome{Shard: a.claim.Shard}, a.refusal)
	}
	// Its claim is for its first shard alone, which is not to blame if another has no quorum.
	leave := sync.OnceFunc(func() { p.client.Leave(a.claim) })
	patience := time.AfterFunc(maxAcrossClaim, leave)
	outcome, err := p.store.Do(ctx, txn)
	patience.Stop()
	leave()
	return p.answerTo(&a, outcome, err)
}

// collect waits for transactions, and returns their answers. It sends none itself, since
// a client that does not read would then keep the claims of the rest from other clients.
//
// One that must wait for a lock is answered by itself, and gives up its claim meanwhile, so that
// it delays no request for other keys.
func (m *message) collect(txns []accepted) []answer {
	answers := make([]answer, 0, len(txns))
	for i := range txns {
		a := &txns[i]
		if a.pending == nil {
			answers = append(answers, m.answerTo(a, ops.Outcome{Shard: a.claim.Shard}, a.refusal))
			continue
		}
		if a.pending.Blocked() {
			m.client.Leave(a.claim)
			m.await(func() []answer {
				outcome, err := a.pending.Wait()
				return []answer{m.answerTo(a, outcome, err)}
			})
			continue
		}
		outcome, err := a.pending.Wait()
		m.client.Leave(a.claim)
		answers = append(answers, m.answerTo(a, outcome, err))
	}
	return answers
}

func (p *pipeline) answerTo(a *accepted, outcome ops.Outcome, err error) answer {
	a.pending = nil
	reply, bytes := p.txnReply(a.tag, outcome, err)
	return p.hold(reply, bytes, a.charged, a.writes)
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
	if more := bytes - charged; more > 0 && p.client.Take(more) {
		charged += more
	} else if more > 0 {
		err := admission.ErrNoMemory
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
		p.client.Give(charged)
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
