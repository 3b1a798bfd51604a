package integration

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"connectrpc.com/grpcreflect/v2"

	"github.com/rafthost/raft-host/internal/client/apiconv"
	"github.com/rafthost/raft-host/internal/client/remote"
	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/kv/client"
	"github.com/rafthost/raft-host/kv/ops"
	pb "github.com/rafthost/raft-host/proto/rafthost/v1"
	rpc "github.com/rafthost/raft-host/proto/rafthost/v1/rafthostv1connect"
	"github.com/rafthost/raft-host/shard"
)

// overGRPC returns a gRPC client of one host, which retries nothing.
func overGRPC(t *testing.T, url, token string, tlsConfig *tls.Config) *connect.Client {
	pool, err := remote.NewPool([]string{url}, token, tlsConfig)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(pool.Close)
	return connect.NewClient(connecthttp.NewTransport(pool, url, connecthttp.WithGRPC()))
}

// fetch makes an HTTP/1.1 request, a POST of JSON if it has a body.
func fetch(t *testing.T, tlsConfig *tls.Config, url, body string, headers ...string) (int, string) {
	t.Helper()
	method := http.MethodPost
	if body == "" {
		method = http.MethodGet
	}
	req, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	if err != nil {
		t.Fatal(err)
	}
	req.Header.Set("Content-Type", "application/json")
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	req.Host = req.Header.Get("Host")
	res, err := (&http.Transport{TLSClientConfig: tlsConfig, DisableKeepAlives: true}).RoundTrip(req)
	if err != nil {
		t.Fatal(err)
	}
	defer res.Body.Close()
	text, err := io.ReadAll(res.Body)
	if err != nil {
		t.Fatal(err)
	}
	return res.StatusCode, string(text)
}

func TestAPI(t *testing.T) {
	t.Parallel()
	ctx, c := t.Context(), harness.New(t, "quic", "--shards", "2")
	c.Found("a", "b", "c")
	c.Join("d")
	url := "http://" + c.Host("d").API // a host with no replica

	const put, get = rpc.KVServicePutProcedure, rpc.KVServiceGetProcedure
	for _, step := range []struct {
		path, body string
		headers    []string
		status     int
		want       string
	}{
		{"/healthz", "", nil, 200, "ok"},
		{"/readyz", "", nil, 200, "ok"},
		{get, `{"key":"aw=="}`, nil, 404, "key not found"},
		{put, `{"key":"aw==","value":"dg==","ifVersion":0}`, nil, 200, "version"},
		{put, `{"key":"aw==","value":"eA==","ifVersion":0}`, nil, 400, "REASON_CONDITION_FAILED"},
		{put, `{"key":"aw==","value":"eA==","ifVersoin":0}`, nil, 400, "ifVersoin"},
		{put, `{"key":"aw==","value":"eA=="}`, []string{"Origin", "http://page.test"}, 403, "refused"},
		{put, `{"key":"aw==","value":"eA=="}`, []string{"Host", "rebound.test"}, 403, "--api-names"},
		{get, `{"key":"aw=="}`, nil, 200, `"dg=="`},
		{put, `{"key":"eg=="}`, nil, 200, "version"},
		{rpc.RangeServiceScanRangeProcedure, `{"reverse":true,"limit":1}`, nil, 200, `"eg=="`},
		{rpc.RangeServiceCountProcedure, `{"end":"eg=="}`, nil, 200, `"1"`},
		{rpc.RangeServiceDeleteRangeProcedure, `{}`, nil, 400, "set all"},
		{rpc.RangeServiceDeleteRangeProcedure, `{"prefix":"eg=="}`, nil, 200, `"1"`},
		{rpc.KVServiceTxnProcedure, `{"ops":[{"kind":257}]}`, nil, 400, "unknown kind"},
		{rpc.KVServiceTxnProcedure, `{"ops":[{}` + strings.Repeat(",{}", 1<<18) + `]}`, nil, 400, "parts"},
		{put, `{"value":"` + strings.Repeat("A", apiconv.MaxRequestBytes) + `"}`, nil, 429, "larger than"},
	} {
		if status, text := fetch(t, nil, url+step.path, step.body, step.headers...); status != step.status || !strings.Contains(text, step.want) {
			t.Errorf("%s %.60s: %d %.300s; want %d and %q", step.path, step.body, status, text, step.status, step.want)
		}
	}

	for _, line := range []string{"get k --tls", "status --tls"} {
		if r := c.Run(strings.Fields(line)...); !strings.Contains(r.Stderr, "does not serve TLS") || strings.Contains(r.Stderr, "deadline") {
			t.Errorf("%s: %v", line, r)
		}
	}

	reflection := grpcreflect.NewClient(overGRPC(t, url, "", nil)).NewStream(ctx)
	if services, err := reflection.ListServices(); err != nil || !slices.Contains(services, rpc.KVServiceName) {
		t.Errorf("reflection lists %v, %v", services, err)
	}
	_ = reflection.Close()

	// A newer client's condition is never dropped, and costs the other calls of a pipeline nothing.
	newer := &pb.TxnRequest{Ops: []*pb.Op{{Kind: pb.Op_KIND_DELETE, Key: []byte("k")}}}
	newer.Ops[0].ProtoReflect().SetUnknown([]byte{0xf8, 0x07, 0x01}) // field 127
	service := rpc.NewKVServiceClient(overGRPC(t, url, "", nil))
	if _, err := service.Txn(ctx, newer); connect.CodeOf(err) != connect.CodeInvalidArgument || !strings.Contains(err.Error(), "field 127") {
		t.Errorf("an unknown field: %v", err)
	}
	stream, err := service.Pipeline(ctx)
	if err != nil {
		t.Fatal(err)
	}
	_ = stream.Send(&pb.PipelineRequest{Calls: []*pb.Call{{Request: &pb.Call_Txn{Txn: newer}}}})
	_, _ = stream.Receive() // the greeting
	if res, err := stream.Receive(); err != nil || res.GetReplies()[0].GetError().GetReason() != pb.Reason_REASON_INVALID {
		t.Errorf("an unknown field in a pipeline: %v, %v", res, err)
	}
	_ = stream.Close()

	// One write, sent to every host, counts once.
	for _, h := range c.Hosts {
		kv := rpc.NewKVServiceClient(overGRPC(t, "http://"+h.API, "", nil))
		res, err := kv.Increment(ctx, &pb.IncrementRequest{Key: []byte("n"), Id: &pb.RequestId{Client: 9, Seq: 1, Floor: 1}})
		if err != nil || res.GetValue() != 1 {
			t.Errorf("through %s: %v, %v", h.Name, res, err)
		}
	}

	kv := c.Client()
	transfer := ops.Txn{
		Guards: []ops.Guard{{Key: []byte("{t}lock")}},
		Ops: []ops.Op{
			{Kind: ops.Increment, Key: []byte("{t}from"), N: -5},
			{Kind: ops.Increment, Key: []byte("{t}to"), N: 5},
			{Kind: ops.Put, Key: []byte("{t}to"), If: ops.IfPresent | ops.IfExpiry, Return: true},
			{Kind: ops.Put, Key: []byte("{t}lock")},
		},
	}
	out, err := kv.Do(ctx, transfer)
	if err != nil || out.Results[0].N != -5 || out.Results[2].Changed || string(out.Results[2].Value) != "5" {
		t.Fatalf("transaction: %+v, %v", out, err)
	}
	_, err = kv.Do(ctx, transfer)
	if guard, ok := errors.AsType[*ops.GuardError](err); !ok || guard.Version != out.Results[3].Version {
		t.Errorf("transaction again: %v", err)
	}

	// A shard without a quorum holds up no other, on the same connection.
	stuckKey, freeKey := []byte("b"), []byte("a")
	if _, err := kv.Put(ctx, stuckKey, nil); err != nil {
		t.Fatal(err)
	}
	c.Must("shard", "move", "1", "--to", "a,d")
	c.Host("d").Kill()
	stuckCtx, abandon := context.WithCancel(ctx)
	stuck := make(chan error, 200)
	for range cap(stuck) {
		go func() {
			_, err := kv.Increment(stuckCtx, []byte("{b}n"), 1)
			stuck <- err
		}()
	}
	for range 50 {
		if _, err := kv.Increment(ctx, freeKey, 1); err != nil {
			t.Fatal(err)
		}
	}
	if _, err := kv.GetStale(ctx, stuckKey); err != nil || len(stuck) > 0 {
		t.Errorf("without a quorum, %d writes have ended, and a stale read: %v", len(stuck), err)
	}
	abandon()
	unknown := 0
	for range cap(stuck) {
		if errors.Is(<-stuck, shard.ErrOutcomeUnknown) {
			unknown++
		}
	}
	c.Start(c.Host("d"))
	if n, err := kv.Increment(ctx, []byte("{b}n"), 0); err != nil || int(n) > unknown {
		t.Errorf("%d writes had an unknown outcome, and the counter is %d, %v", unknown, n, err)
	}
}

// selfSigned writes a certificate that serves as its own authority, for
// loopback and for the hosts a and b.
func selfSigned(t *testing.T, dir string) (certFile, keyFile string, trust *tls.Config) {
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{
		NotAfter: time.Now().Add(time.Hour), DNSNames: []string{"a", "b"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	cert, certErr := x509.CreateCertificate(rand.Reader, template, template, public, private)
	key, keyErr := x509.MarshalPKCS8PrivateKey(private)
	certFile, keyFile = filepath.Join(dir, "cert.pem"), filepath.Join(dir, "key.pem")
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})
	if err := errors.Join(certErr, keyErr, os.WriteFile(certFile, certPEM, 0o600),
		os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), 0o600)); err != nil {
		t.Fatal(err)
	}
	trust = &tls.Config{RootCAs: x509.NewCertPool(), MinVersion: tls.VersionTLS12}
	trust.RootCAs.AppendCertsFromPEM(certPEM)
	return certFile, keyFile, trust
}

func TestTLSAndTokens(t *testing.T) {
	t.Parallel()
	const reader, writer, admin = "reader-0123456789", "writer-0123456789", "admin-0123456789"
	dir := t.TempDir()
	cert, key, trust := selfSigned(t, dir)
	tokens := filepath.Join(dir, "tokens")
	if err := os.WriteFile(tokens, []byte("read "+reader+"\nwrite "+writer+"\nadmin "+admin+"\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	c := harness.New(t, "quic", "--shards", "1", "--api-cert", cert, "--api-key", key, "--api-tokens", tokens,
		"--peer-ca", cert, "--peer-cert", cert, "--peer-key", key)
	c.Found("a", "b")
	as := func(token string) shell {
		return shell{t, append(c.CommandEnv(), "RAFT_HOST_CA="+cert, "RAFT_HOST_TOKEN="+token)}
	}
	as("").ends(1, "token is required", "", "get", "k")
	as("not-one-0123456789").ends(1, "token is required", "", "status")
	as(reader).ends(1, "the write role", "", "put", "k", "denied")
	as(writer).prints("", "", "put", "k", "v")
	as(writer).ends(1, "the admin role", "", "shard", "lead", "1", "--to", "b")
	as(admin).ends(0, "led by b", "", "shard", "lead", "1", "--to", "b")
	as(reader).ends(0, "have a quorum", "", "status")
	shell{t, c.CommandEnv()}.ends(1, "with --ca", "", "get", "k", "--tls", "--token", reader)
	for _, line := range []string{"get k", "status"} {
		if r := c.Run(strings.Fields(line)...); !strings.Contains(r.Stderr, "serves TLS") || strings.Contains(r.Stderr, "deadline") {
			t.Errorf("%s without TLS: %v", line, r)
		}
	}

	url := "https://" + c.Host("a").API
	for path, want := range map[string]int{"/healthz": 200, "/readyz": 200, "/": 401, "/metrics": 401, rpc.KVServiceGetProcedure: 401} {
		if status, _ := fetch(t, trust, url+path, ""); status != want {
			t.Errorf("%s without a token: status %d, want %d", path, status, want)
		}
	}
	kv := rpc.NewKVServiceClient(overGRPC(t, url, reader, trust))
	_, putErr := kv.Put(t.Context(), &pb.PutRequest{Key: []byte("k")})
	_, txnErr := kv.Txn(t.Context(), &pb.TxnRequest{Ops: []*pb.Op{{Kind: pb.Op_KIND_DELETE, Key: []byte("k")}}})
	if connect.CodeOf(putErr) != connect.CodePermissionDenied || connect.CodeOf(txnErr) != connect.CodePermissionDenied {
		t.Errorf("a reader's writes over gRPC: %v; %v", putErr, txnErr)
	}
	if _, err := rpc.NewRangeServiceClient(overGRPC(t, url, reader, trust)).DeleteRange(t.Context(), &pb.DeleteRangeRequest{All: true}); connect.CodeOf(err) != connect.CodePermissionDenied {
		t.Errorf("a reader's deletion of a range: %v", err)
	}
	as(reader).prints("v", "", "get", "k")

	// Taking a token away reaches a connection that is already open.
	open, err := client.New(client.Config{Endpoints: c.Endpoints(), Token: reader, TLS: trust})
	if err != nil {
		t.Fatal(err)
	}
	defer open.Close()
	if _, err := open.Get(t.Context(), []byte("k")); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(tokens, []byte("admin "+admin+"\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	harness.Eventually(t, func() error {
		if _, err := open.Get(t.Context(), []byte("k")); !errors.Is(err, client.ErrDenied) {
			return errors.Join(errors.New("the token still works"), err)
		}
		return nil
	})
}
