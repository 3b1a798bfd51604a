package sim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"

	"google.golang.org/protobuf/encoding/protowire"
)

// This file describes what the first release, of level 1, can read. It is frozen: it
// uses no constant or decoder of the product, and a new field or kind is never added
// to it. Whatever it refuses must wait for level 2.

// A format is a protobuf message of the first release.
type format struct {
	name string
	// fields has the field numbered 1 first, with no gaps.
	fields []field
	// The bytes of field number payload are judged by the value of field number selector.
	selector, payload protowire.Number
	payloads          map[uint64]func([]byte) error
}

type field struct {
	wireType protowire.Type
	// highest bounds a varint, and check, unless nil, judges bytes.
	highest uint64
	check   func([]byte) error
}

var (
	number  = upTo(math.MaxUint64)
	boolean = upTo(1)
	fixed   = field{wireType: protowire.Fixed64Type}
	opaque  = nested(nil)
)

func upTo(highest uint64) field { return field{wireType: protowire.VarintType, highest: highest} }

func nested(check func([]byte) error) field {
	return field{wireType: protowire.BytesType, check: check}
}

// The highest value of each enumeration, and all the flags of a command.
const (
	lastMessageKind = 15
	lastEntryKind   = 4
	lastRecordKind  = 3
	lastOp          = 13
	lastCode        = 17
	lastPhase       = 2
	lastRole        = 2
	commandFlags    = 0b11111
)

var (
	releasedFrame = format{name: "frame", fields: []field{
		fixed, fixed, fixed, nested(releasedBeat.check),
		nested(releasedMessage.check), nested(releasedRequest.check), nested(releasedReply.check),
	}}
	releasedBeat    = format{name: "beat", fields: []field{fixed, boolean, fixed, fixed}}
	releasedMessage = format{name: "message", fields: []field{
		number, upTo(lastMessageKind), number, number, number, number, number, number, number, number,
		number, nested(releasedEntry.check), number, number, nested(releasedBase.check), boolean, boolean, boolean, nested(releasedTrace.check),
	}}
	releasedTrace   = format{name: "mark", fields: []field{number, opaque}}
	releasedRequest = format{
		name:     "request",
		fields:   []field{number, number, upTo(lastOp), fixed, number, number, number, number, number, opaque, opaque, boolean},
		selector: 3, payload: 10, payloads: map[uint64]func([]byte) error{7: releasedChange.check, 13: releasedSplit.check},
	}
	releasedReply  = format{name: "reply", fields: []field{number, number, upTo(lastCode), number, fixed, opaque}}
	releasedChange = format{name: "change", fields: []field{opaque, opaque, boolean, number}}
	releasedSplit  = format{name: "split", fields: []field{number, opaque}}

	releasedStatus = format{name: "status", fields: []field{
		number, opaque, fixed, fixed, number, number, number, number, boolean,
		nested(releasedMembership.check), nested(releasedProgress.check), nested(releasedSide.check), nested(releasedSide.check), opaque,
	}}
	releasedMembership = format{name: "membership", fields: []field{
		number, boolean, upTo(lastPhase), opaque, opaque, opaque, nested(releasedChange.check),
	}}
	releasedProgress = format{name: "progress", fields: []field{fixed, boolean, number, boolean, number}}
	releasedSide     = format{name: "side", fields: []field{number, number}}

	releasedBatch  = format{name: "batch", fields: []field{nested(releasedRecord.check)}}
	releasedRecord = format{name: "record", fields: []field{
		number, number, upTo(lastRecordKind), number, number, number, nested(releasedBase.check), number, nested(releasedEntry.check),
	}}

	releasedEntry = format{
		name:     "entry",
		fields:   []field{number, upTo(lastEntryKind), opaque, nested(releasedConfig.check)},
		selector: 2, payload: 3, payloads: map[uint64]func([]byte) error{
			0: checkEmpty, 1: checkEmpty, 2: checkReleasedCommands, 3: checkEmpty, 4: releasedSplit.check,
		},
	}
	releasedConfig = format{name: "configuration", fields: []field{
		number, upTo(lastPhase), boolean, nested(releasedMember.check), number, upTo(1),
	}}
	releasedMember = format{name: "member", fields: []field{number, fixed, upTo(lastRole), upTo(lastRole)}}
	releasedBase   = format{name: "base", fields: []field{
		nested(releasedCharter.check), number, number, nested(releasedConfig.check), nested(releasedImage.check), opaque,
	}}
	releasedCharter = format{name: "charter", fields: []field{opaque, opaque, number, number}}
	releasedImage   = format{name: "image", fields: []field{
		nested(checkReleasedSnapshot), opaque, number, {wireType: protowire.Fixed32Type},
	}}
)

// check returns an error if b holds anything that the format lacks.
func (f *format) check(b []byte) error {
	var selector uint64
	var payload []byte
	for len(b) > 0 {
		num, wireType, size := protowire.ConsumeField(b)
		if size < 0 {
			return fmt.Errorf("%s: %w", f.name, protowire.ParseError(size))
		}
		if int(num) > len(f.fields) || f.fields[num-1].wireType != wireType {
			return fmt.Errorf("%s has field %d, of wire type %d", f.name, num, wireType)
		}
		known, value := &f.fields[num-1], b[protowire.SizeTag(num):size]
		switch b = b[size:]; wireType {
		case protowire.VarintType:
			v, _ := protowire.ConsumeVarint(value)
			if v > known.highest {
				return fmt.Errorf("%s has %d in field %d", f.name, v, num)
			}
			if num == f.selector {
				selector = v
			}
		case protowire.BytesType:
			if value, _ = protowire.ConsumeBytes(value); num == f.payload {
				payload = value
			}
			if err := f.within(known.check, value); err != nil {
				return err
			}
		}
	}
	if len(payload) == 0 {
		return nil
	}
	return f.within(f.payloads[selector], payload)
}

func (f *format) within(check func([]byte) error, b []byte) error {
	if check == nil {
		return nil
	}
	if err := check(b); err != nil {
		return fmt.Errorf("%s: %w", f.name, err)
	}
	return nil
}

func checkEmpty(b []byte) error {
	if len(b) > 0 {
		return errors.New("its kind has no data")
	}
	return nil
}

// A reader walks the formats that are not protobuf.
type reader struct {
	rest  []byte
	short bool
}

func (r *reader) more() bool { return len(r.rest) > 0 && !r.short }

func (r *reader) take(n uint64) (b []byte) {
	if n > uint64(len(r.rest)) {
		r.short = true
		return nil
	}
	b, r.rest = r.rest[:n], r.rest[n:]
	return b
}

// varints reads n of them, and returns the last.
func (r *reader) varints(n int) (v uint64) {
	for range n {
		var size int
		v, size = binary.Uvarint(r.rest)
		r.short = r.short || size <= 0
		r.rest = r.rest[max(size, 0):]
	}
	return v
}

func (r *reader) end(what string) error {
	if r.short {
		return fmt.Errorf("%s has another layout", what)
	}
	return nil
}

func checkReleasedCommands(b []byte) error {
	r := reader{rest: b}
	for r.varints(1); r.more(); {
		flags := r.varints(1)
		if flags&^commandFlags != 0 {
			return fmt.Errorf("a command has the flags %#b", flags)
		}
		has := func(bit int) uint64 { return flags >> bit & 1 }
		r.take(8 * has(0))                           // client
		r.varints(int(has(1) + has(2) + 1 + has(3))) // floor, since, sequence, after
		r.take(25 * has(4))                          // trace
		r.take(r.varints(1))
	}
	return r.end("an entry of commands")
}

// checkReleasedSnapshot judges the table of results. What follows it is the state machine's.
func checkReleasedSnapshot(b []byte) error {
	r := reader{rest: b}
	return errors.Join(checkReleasedTable(r.take(r.varints(1))), r.end("a snapshot"))
}

func checkReleasedTable(b []byte) error {
	r := reader{rest: b}
	for r.varints(2); r.more(); {
		r.take(8)
		for results := r.varints(4); results > 0 && !r.short; results-- {
			r.take(r.varints(2))
		}
	}
	return r.end("a table of results")
}

// checkReleasedMark judges what a state machine on disk is given to store with its data.
func checkReleasedMark(b []byte) error {
	r := reader{rest: b}
	if version := r.varints(1); version != 1 {
		return fmt.Errorf("a state machine's mark has version %d", version)
	}
	r.take(8)
	slot := r.varints(2)
	if r.varints(1); slot == 0 {
		return checkReleasedTable(r.rest)
	}
	for r.more() {
		for commands := r.varints(3); commands > 0 && !r.short; commands-- {
			r.take(8)
			r.take(r.varints(3))
		}
	}
	return r.end("a journal of results")
}

// checkReleasedHeader judges the start of a file of the log, which is all zeros while
// the file is being prepared.
func checkReleasedHeader(b []byte) error {
	if len(b) < 12 || b[0] == 0 {
		return nil
	}
	if start := string(b[:12]); start != "RAFTHSEG\x01\x00\x00\x00" && start != "RAFTHLOG\x01\x00\x00\x00" {
		return fmt.Errorf("a file of the log begins with %q", start)
	}
	return nil
}
