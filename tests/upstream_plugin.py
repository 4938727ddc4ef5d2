"""A pytest plugin that runs scikit-learn's own SVM tests on jaxsvm's classes."""

import sklearn.svm

import jaxsvm

# The tests that do not apply, by exact name under each reason.
INAPPLICABLE = {
    "It tests liblinear's estimators": """
        test_crammer_singer_binary test_dense_liblinear_intercept_handling test_dual_auto
        test_dual_auto_edge_cases test_liblinear_set_coef test_linear_svm_convergence_warnings
        test_linearsvc test_linearsvc_crammer_singer test_linearsvc_fit_sampleweight
        test_linearsvc_iris test_linearsvc_parameters test_linearsvc_verbose
        test_linearsvm_liblinear_sample_weight test_linearsvr test_linearsvr_fit_sampleweight
        test_lsvc_intercept_scaling_zero test_sparse_liblinear_intercept_handling
    """,
    "It reads or writes private attributes": """
        test_gamma_scale test_svc_raises_error_internal_representation test_tweak_params
    """,
    "It expects probabilities to be deprecated": """
        test_probability_raises_futurewarning test_svc_nusvc_probA_probB_deprecated
    """,
    "It expects a limit of scikit-learn's own on input or on callable kernels": """
        test_bad_input test_custom_kernel_not_array_input test_svr_errors
    """,
    "It counts LIBSVM's iterations, or matches its warning": """
        test_libsvm_convergence_warnings test_timeout
    """,
    "It needs the tied votes of LIBSVM's inexact solution": "test_svc_ovr_tie_breaking",
}


def pytest_configure():
    for name in ("SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"):
        setattr(sklearn.svm, name, getattr(jaxsvm, name))


def pytest_collection_modifyitems(items):
    names = " ".join(INAPPLICABLE.values()).split()
    items[:] = [item for item in items if item.originalname not in names]
