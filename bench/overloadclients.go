package main

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"

	"google.golang.org/protobuf/proto"

	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
)

// These clients speak the protocols directly. A library's would try a refused request
// again, and hide the refusals that are to be counted.

func broken(err error) outcomes { return outcomes{failed: 1, failure: err} }

// redisRow makes a request of each of the commands in turn.
func redisRow(name string, depth int, commands ...func(n int) [][]byte) overloadRow {
	return overloadRow{"redis-" + name, depth, func(ctx context.Context, o *overload) (sender, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", o.redis)
		if err != nil {
			return nil, err
		}
		context.AfterFunc(ctx, func() { _ = conn.Close() })
		in, out := bufio.NewReaderSize(conn, 64<<10), bufio.NewWriter(conn)
		return func(first int) (t outcomes) {
			for n := first; n < first+depth; n++ {
				for _, command := range commands {
					writeCommand(out, command(n))
				}
			}
			if err := out.Flush(); err != nil {
				return broken(err)
			}
			for range depth {
				var firstError string
				for range commands {
					errorText, err := skipReply(in)
					if err != nil {
						return broken(err)
					}
					firstError = cmp.Or(firstError, errorText)
				}
				t.note(errorFrom(firstError))
			}
			return t
		}, nil
	}}
}

// writeCommand leaves errors to the writer's Flush.
func writeCommand(out *bufio.Writer, args [][]byte) {
	header := func(kind byte, n int) {
		_, _ = out.Write(append(strconv.AppendInt(append(out.AvailableBuffer(), kind), int64(n), 10), "\r\n"...))
	}
	header('*', len(args))
	for _, arg := range args {
		header('$', len(arg))
		_, _ = out.Write(arg)
		_, _ = out.WriteString("\r\n")
	}
}

// skipReply reads one reply, and returns the first error in it.
func skipReply(in *bufio.Reader) (errorText string, err error) {
	line, err := in.ReadSlice('\n')
	if err != nil {
		return "", err
	}
	kind, text := line[0], bytes.TrimSpace(line[1:])
	if kind == '-' {
		return string(text), nil
	} else if kind != '$' && kind != '*' {
		return "", nil
	}
	n, err := strconv.Atoi(string(text))
	if kind == '$' && n >= 0 && err == nil {
		_, err = in.Discard(n + len("\r\n"))
	}
	for ; kind == '*' && n > 0 && err == nil; n-- {
		var inner string
		inner, err = skipReply(in)
		errorText = cmp.Or(errorText, inner)
	}
	return errorText, err
}

// A poster makes HTTP requests on a connection of its own.
type poster func(method, contentType string, body io.Reader) (*http.Response, error)

func newPoster(ctx context.Context, addr string, http2 bool) poster {
	var protocols http.Protocols
	protocols.SetHTTP1(!http2)
	protocols.SetUnencryptedHTTP2(http2)
	transport := &http.Transport{Protocols: &protocols, DialContext: func(_ context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		if err == nil {
			context.AfterFunc(ctx, func() { _ = conn.Close() })
		}
		return conn, err
	}}
	return func(method, contentType string, body io.Reader) (*http.Response, error) {
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+addr+"/rafthost.v1."+method, body)
		if err != nil {
			return nil, err
		}
		req.Header.Set("Content-Type", contentType)
		return transport.RoundTrip(req)
	}
}

func apiRow(name, method string, request func(n int) proto.Message) overloadRow {
	return overloadRow{"api-" + name, 1, func(ctx context.Context, o *overload) (sender, error) {
		post := newPoster(ctx, o.api, false)
		return func(n int) (t outcomes) {
			body, err := proto.Marshal(request(n))
			if err != nil {
				return broken(err)
			}
			res, err := post(method, "application/proto", bytes.NewReader(body))
			if err != nil {
				return broken(err)
			}
			defer res.Body.Close()
			var errorText bytes.Buffer
			sink := io.Discard
			if res.StatusCode != http.StatusOK {
				sink = &errorText
				errorText.WriteString(res.Status)
			}
			if _, err := io.Copy(sink, res.Body); err != nil {
				return broken(err)
			}
			t.note(errorFrom(errorText.String()))
			return t
		}, nil
	}}
}

// A pipelineStream is one call of KVService/Pipeline, in the Connect protocol.
type pipelineStream struct {
	out      *io.PipeWriter
	response *http.Response
}

func openPipeline(ctx context.Context, post poster) (*pipelineStream, error) {
	body, out := io.Pipe()
	context.AfterFunc(ctx, func() { _ = body.Close() })
	res, err := post("KVService/Pipeline", "application/connect+proto", body) //nolint:bodyclose // exchange does, or else ctx ends it
	if err != nil {
		return nil, err
	}
	return &pipelineStream{out, res}, nil
}

// exchange reports whether the stream is still open.
func (s *pipelineStream) exchange(req *pb.PipelineRequest) (t outcomes, open bool) {
	message, err := proto.MarshalOptions{}.MarshalAppend(make([]byte, 5, 5+proto.Size(req)), req)
	if err != nil {
		return broken(err), true
	}
	binary.BigEndian.PutUint32(message[1:], uint32(len(message)-5))
	_, _ = s.out.Write(message) // if the host has ended the stream, the response says why
	for left := len(req.GetCalls()); left > 0; {
		res, err := s.receive()
		if err != nil {
			for range left {
				t.note(errorFrom(err.Error()))
			}
			_, _ = s.out.Close(), s.response.Body.Close()
			return t, false
		}
		for _, reply := range res.GetReplies() {
			if left--; reply.GetError() == nil {
				t.note(nil)
			} else {
				t.note(errorFrom(reply.GetError().String()))
			}
		}
	}
	return t, true
}

func (s *pipelineStream) receive() (*pb.PipelineResponse, error) {
	var envelope [5]byte
	if _, err := io.ReadFull(s.response.Body, envelope[:]); err != nil {
		return nil, fmt.Errorf("reading a pipeline: %w", err)
	}
	message := make([]byte, binary.BigEndian.Uint32(envelope[1:]))
	if _, err := io.ReadFull(s.response.Body, message); err != nil {
		return nil, fmt.Errorf("reading a pipeline: %w", err)
	}
	if envelope[0] != 0 { // the end of the stream, in JSON
		return nil, errors.New(string(message))
	}
	res := new(pb.PipelineResponse)
	return res, proto.Unmarshal(message, res)
}

func pipelineRow(name string, depth int, call func(n int) *pb.Call) overloadRow {
	return overloadRow{"pipeline-" + name, depth, func(ctx context.Context, o *overload) (sender, error) {
		post := newPoster(ctx, o.api, true)
		var stream *pipelineStream
		return func(first int) outcomes {
			if stream == nil {
				var err error
				if stream, err = openPipeline(ctx, post); err != nil {
					return broken(err)
				}
			}
			req := &pb.PipelineRequest{Calls: make([]*pb.Call, depth)}
			for i := range req.Calls {
				req.Calls[i] = call(first + i)
				req.Calls[i].Tag = uint64(first + i)
			}
			t, open := stream.exchange(req)
			if !open {
				stream = nil
			}
			return t
		}, nil
	}}
}
