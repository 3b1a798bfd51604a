package deploy

import (
	"bytes"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
	"github.com/rafthost/raft-host/internal/testing/harness/netns"
)

const (
	chart     = "../../deploy/helm/raft-host"
	namespace = "data"

	kubeconfig = `{"apiVersion": "v1", "kind": "Config", "current-context": "test",
"clusters": [{"name": "test", "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": true}}],
"users": [{"name": "test", "user": {"token": "secret"}}],
"contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "` + namespace + `"}}]}`
)

// An apiServer is a real Kubernetes API server, with no node and no controller.
type apiServer struct {
	t      *testing.T
	within *netns.Namespace
	dir    string
}

func startAPIServer(t *testing.T, within *netns.Namespace) *apiServer {
	t.Helper()
	s := &apiServer{t, within, t.TempDir()}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	der, err := x509.MarshalECPrivateKey(key)
	must(t, err)
	keyFile, tokens := filepath.Join(s.dir, "accounts.key"), filepath.Join(s.dir, "tokens.csv")
	writeFile(t, keyFile, pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}))
	writeFile(t, tokens, []byte("secret,test,1,system:masters\n"))
	writeFile(t, filepath.Join(s.dir, "kubeconfig"), []byte(kubeconfig))
	s.run("ip", "link", "set", "lo", "up")
	must(t, within.Do(func() error {
		harness.SpawnProgram(t, "etcd", "etcd", nil, "--data-dir", filepath.Join(s.dir, "etcd"))
		harness.SpawnProgram(t, "kube-apiserver", "kube-apiserver", nil,
			"--etcd-servers=http://127.0.0.1:2379", "--bind-address=127.0.0.1", "--advertise-address=192.0.2.1", "--endpoint-reconciler-type=none",
			"--cert-dir="+s.dir, "--token-auth-file="+tokens, "--service-cluster-ip-range=10.96.0.0/24",
			"--service-account-issuer=test", "--service-account-key-file="+keyFile, "--service-account-signing-key-file="+keyFile,
			"--disable-admission-plugins=ServiceAccount") // No controller makes the default account.
		return nil
	}))
	harness.Eventually(t, func() error {
		_, err := s.try(nil, "kubectl", "get", "--raw=/readyz")
		return err
	})
	s.run("kubectl", "create", "namespace", namespace)
	s.run("kubectl", "label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
	return s
}

func (s *apiServer) try(input []byte, program string, args ...string) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(s.t.Context(), program, args...)
	cmd.Env = append(cmd.Environ(), "KUBECONFIG="+filepath.Join(s.dir, "kubeconfig"), "HOME="+s.dir)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(input), &stdout, &stderr
	if err := s.within.Do(cmd.Run); err != nil {
		return nil, fmt.Errorf("%s: %w: %s", cmd, err, &stderr)
	}
	return stdout.Bytes(), nil
}

func (s *apiServer) run(program string, args ...string) []byte {
	s.t.Helper()
	out, err := s.try(nil, program, args...)
	must(s.t, err)
	return out
}

// get returns an object as the server has it.
func get[T any](s *apiServer, kind, name string) (object T) {
	s.t.Helper()
	must(s.t, json.Unmarshal(s.run("kubectl", "get", kind, name, "--output=json"), &object))
	return object
}

func (s *apiServer) secret(name string) map[string][]byte {
	return get[struct{ Data map[string][]byte }](s, "secret", name).Data
}

// requireAdmitted has the server judge the pod that a StatefulSet's controller would make.
func (s *apiServer) requireAdmitted(name string) {
	s.t.Helper()
	spec := get[struct {
		Spec struct {
			Template struct{ Spec map[string]json.RawMessage }
		}
	}](s, "statefulset", name).Spec.Template.Spec
	claim := `[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}},`
	spec["volumes"] = append([]byte(claim), bytes.TrimSpace(spec["volumes"])[1:]...)
	encoded, err := json.Marshal(spec)
	must(s.t, err)
	pod := fmt.Appendf(nil, `{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": %q}, "spec": %s}`, name, encoded)
	_, err = s.try(pod, "kubectl", "create", "--dry-run=server", "--validate=strict", "--filename=-")
	must(s.t, err)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// writeFile replaces a file at one instant, and makes it readable by all.
func writeFile(t *testing.T, path string, data []byte) {
	t.Helper()
	must(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path+".new", data, 0o644), os.Rename(path+".new", path)))
}
