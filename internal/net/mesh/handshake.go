package mesh

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"google.golang.org/protobuf/proto"

	"github.com/rafthost/raft-host/internal/net/mesh/meshpb"
	"github.com/rafthost/raft-host/shard"
	"github.com/rafthost/raft-host/transport"
)

// Both sides speak the highest version that lies in both of their ranges.
const (
	minVersion = 1
	maxVersion = 1
)

const (
	maxHelloBytes     = 16 << 10
	maxAdmissionBytes = 32 << 20
)

var errMalformed = errors.New("malformed message")

// hello introduces this host.
func (m *Mesh) hello(st *state, purpose meshpb.Purpose) *meshpb.Hello {
	h := &meshpb.Hello{
		MinVersion: minVersion, MaxVersion: maxVersion, Purpose: purpose,
		Cluster: st.cluster, Established: st.established, From: st.self().encode(), Agreed: encodeVersions(st.agreed),
	}
	if purpose == meshpb.Purpose_PURPOSE_FOUND {
		h.FounderNames = m.founderNames(st)
	}
	return h
}

// A target is whom a dialler expects. Its name and id are unset where unknown.
type target struct {
	addr string
	name string
	id   shard.HostID
}

// dial connects and shakes hands. The context bounds only that.
func (m *Mesh) dial(ctx context.Context, to target, lane transport.Lane, purpose meshpb.Purpose) (transport.Conn, *meshpb.Hello, error) {
	attempt, cancel := context.WithTimeout(ctx, m.cfg.handshakeTimeout())
	defer cancel()
	conn, err := m.cfg.Transport.Dial(attempt, to.addr, lane)
	if err == nil {
		var theirs *meshpb.Hello
		err = guard(attempt, conn, func() (err error) {
			theirs, err = m.greet(conn, to, purpose)
			return err
		})
		if err == nil {
			return conn, theirs, nil
		}
	}
	if ctx.Err() == nil && !errors.Is(err, ErrRefused) {
		m.log.warn(to.addr, "cannot reach peer", "peer", to.name, "addr", to.addr, "err", err)
	}
	return nil, nil, err
}

// guard runs an exchange, and closes conn if it fails or ctx ends first.
func guard(ctx context.Context, conn io.Closer, exchange func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	err := exchange()
	if !stop() {
		return fmt.Errorf("handshake: %w", ctx.Err())
	}
	if err != nil {
		_ = conn.Close()
	}
	return err
}

// greet is the dialler's half of the handshake.
func (m *Mesh) greet(conn transport.Conn, to target, purpose meshpb.Purpose) (*meshpb.Hello, error) {
	st := m.current()
	mine, theirs := m.hello(st, purpose), new(meshpb.Hello)
	mine.ToName, mine.ToId = to.name, uint64(to.id)
	if err := writeMessage(conn, mine); err != nil {
		return nil, err
	}
	if err := readMessage(conn, theirs, maxHelloBytes); err != nil {
		return nil, err
	}
	// Some refusals stop this host for good, so none is believed before the
	// listener has proved to be the host that was wanted.
	objection := checkSender(conn, theirs)
	if objection == nil {
		objection = checkTarget(to, recordOf(theirs.GetFrom()))
	}
	if theirs.GetRefusal() != nil {
		return nil, m.refusedBy(conn, theirs, theirs.GetRefusal(), objection == nil)
	}
	if objection == nil {
		objection = m.checkMembership(st, theirs, purpose)
	}
	err := writeMessage(conn, &meshpb.Verdict{Refusal: objection})
	if objection != nil {
		return nil, m.refusing(conn, theirs, objection)
	}
	return theirs, err
}

// answer is the listener's half of the handshake.
func (m *Mesh) answer(ctx context.Context, conn transport.Conn) (*meshpb.Hello, error) {
	theirs := new(meshpb.Hello)
	var objection *meshpb.Refusal
	switch err := readMessage(conn, theirs, maxHelloBytes); {
	case errors.Is(err, errMalformed):
		objection = refuse(meshpb.Reason_REASON_MALFORMED, "%v", err)
	case err != nil:
		return nil, err
	default:
		objection = m.checkDialler(ctx, conn, theirs)
	}
	st := m.current()
	if objection == nil {
		objection = m.checkMembership(st, theirs, theirs.GetPurpose())
	}
	mine := m.hello(st, theirs.GetPurpose())
	mine.Refusal = objection
	err := writeMessage(conn, mine)
	if objection != nil {
		return nil, m.refusing(conn, theirs, objection)
	}
	var verdict meshpb.Verdict
	if err == nil {
		err = readMessage(conn, &verdict, maxHelloBytes)
	}
	if verdict.GetRefusal() != nil {
		return nil, m.refusedBy(conn, theirs, verdict.GetRefusal(), true)
	}
	return theirs, err
}

// checkDialler checks what only a dialler's hello says.
func (m *Mesh) checkDialler(ctx context.Context, conn transport.Conn, h *meshpb.Hello) *meshpb.Refusal {
	if objection := checkSender(conn, h); objection != nil {
		return objection
	}
	if objection := checkTarget(target{name: h.GetToName(), id: shard.HostID(h.GetToId())}, m.current().self()); objection != nil {
		return objection
	}
	purpose := h.GetPurpose()
	if _, known := meshpb.Purpose_name[int32(purpose)]; !known || purpose == meshpb.Purpose_PURPOSE_UNSPECIFIED ||
		conn.Lane() != transport.Bulk && purpose != meshpb.Purpose_PURPOSE_FRAMES {
		return refuse(meshpb.Reason_REASON_MALFORMED, "%v is not served on the %v lane", purpose, conn.Lane())
	}
	if h.GetEstablished() && h.GetToId() != 0 && !m.isReady() {
		// A member knows this host, so its founding or joining is about to end.
		m.founding.hear(h)
		ctx, cancel := context.WithTimeout(ctx, m.cfg.handshakeTimeout()/2)
		defer cancel()
		_ = m.Ready(ctx) // checkMembership refuses if it did not
	}
	return nil
}

// writeMessage sends a length and a message in one write.
func writeMessage(w io.Writer, msg proto.Message) error {
	b, err := proto.MarshalOptions{}.MarshalAppend(make([]byte, FrameHeaderBytes), msg)
	if err != nil {
		return err
	}
	return writeFrame(w, b)
}

// readMessage reads one message and not a byte more.
func readMessage(r io.Reader, msg proto.Message, limit int) error {
	var header [FrameHeaderBytes]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return fmt.Errorf("handshake: %w", err)
	}
	size, err := frameLength(binary.BigEndian.Uint32(header[:]), limit)
	if err != nil {
		return err
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return fmt.Errorf("handshake: %w", err)
	}
	if err := proto.Unmarshal(body, msg); err != nil {
		return fmt.Errorf("%w: %w", errMalformed, err)
	}
	return nil
}
